openapi: 3.1.0
info:
  title: gpupoold sync protocol
  version: "1"
  description: >-
    How an operator reports its cluster and learns what to run. Both sides ignore fields that they
    do not know. fleet.md explains the behaviour.
paths:
  /v1/sync:
    post:
      operationId: sync
      summary: Report a cluster, and receive its whole desired state
      description: >-
        Sent every sync interval, and promptly after a drain. Any reply but a well-formed 200 is a
        failed sync; redirects are not followed.
      security:
        - token: []
      requestBody:
        required: true
        description: At most 8 MiB, not compressed.
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Report"}
      responses:
        "200":
          description: The desired state. At most 1 MiB, not compressed.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Reply"}
        "400": {$ref: "#/components/responses/Error", description: The report is malformed.}
        "401": {$ref: "#/components/responses/Error", description: The token is missing or unknown.}
        "403": {$ref: "#/components/responses/Error", description: The token is another cluster's.}
        "408": {$ref: "#/components/responses/Error", description: The report took over 10 s.}
        "413": {$ref: "#/components/responses/Error", description: The report is too large.}
        "429": {$ref: "#/components/responses/Error", description: Too many or too costly syncs.}
components:
  securitySchemes:
    token:
      type: http
      scheme: bearer
      description: A token speaks for one cluster.
  responses:
    Error:
      description: A refusal.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Error"}
  schemas:
    Count: {type: integer, minimum: 0, maximum: 10000000}
    Name: {type: string, maxLength: 253}
    Error:
      type: object
      required: [error]
      properties:
        error: {type: string}
    Report:
      type: object
      required: [cluster, pools]
      properties:
        cluster: {$ref: "#/components/schemas/Name"}
        pools:
          type: array
          items: {$ref: "#/components/schemas/PoolReport"}
        workloads:
          type: array
          description: One for each entry of the last reply. Empty until there has been one.
          items: {$ref: "#/components/schemas/WorkloadReport"}
        interval:
          type: number
          description: Seconds between this cluster's syncs.
          exclusiveMinimum: 0
          maximum: 3600
          default: 30
        fields:
          type: array
          description: >-
            The fields of a workload that this operator knows. It ignores any other, so leave the
            model out of an entry that has one: the operator then refuses that entry, and keeps
            its borrowers. Default: all but servedNames, engine, customEngine and podTemplate.
          maxItems: 256
          items: {type: string, maxLength: 253}
    PoolReport:
      type: object
      required: [name, capacity]
      properties:
        name: {$ref: "#/components/schemas/Name"}
        capacity:
          $ref: "#/components/schemas/Count"
          description: >-
            GPUs that borrowers may hold now, those that they do hold included. Tenants, caps,
            the reserve, cooldowns and the schedule are all taken into account.
        resource: {$ref: "#/components/schemas/Name", description: Such as nvidia.com/gpu.}
        nodes:
          type: array
          items: {$ref: "#/components/schemas/NodeReport"}
        running:
          type: array
          description: Borrowers that are bound and not draining, ready or not.
          items: {$ref: "#/components/schemas/BorrowerReport"}
        draining:
          type: array
          description: >-
            Borrowers that are draining, and those that have gone since the last good sync. One
            drain can appear in several reports.
          items: {$ref: "#/components/schemas/BorrowerReport"}
    NodeReport:
      type: object
      required: [name, gpus]
      properties:
        name: {$ref: "#/components/schemas/Name"}
        gpus: {$ref: "#/components/schemas/Count", description: Allocatable.}
        idle: {$ref: "#/components/schemas/Count", description: "Held by no tenant, lent or not."}
        lent: {$ref: "#/components/schemas/Count"}
        product: {$ref: "#/components/schemas/Name", description: "The card, if a label names it."}
    BorrowerReport:
      type: object
      required: [name, workload, node, gpus]
      properties:
        name: {$ref: "#/components/schemas/Name"}
        workload: {$ref: "#/components/schemas/Name"}
        node: {$ref: "#/components/schemas/Name"}
        gpus: {$ref: "#/components/schemas/Count", description: 0 for all but one of those that share a card.}
        ready: {type: boolean, default: false}
        reason:
          $ref: "#/components/schemas/Name"
          description: Why it is drained, such as TenantReclaim. Empty for one that is running.
    WorkloadReport:
      type: object
      required: [name]
      properties:
        name: {$ref: "#/components/schemas/Name"}
        assigned: {$ref: "#/components/schemas/Count", description: The entry's replicas.}
        capacity:
          $ref: "#/components/schemas/Count"
          description: Replicas that would fit if no other workload ran.
        room:
          $ref: "#/components/schemas/Count"
          description: Further replicas that fit beside everything that runs.
        gpus: {$ref: "#/components/schemas/Count", description: "The fewest that a replica takes, or 0 if it shares a card."}
        reason:
          type: string
          maxLength: 500
          description: Why it is refused, fits no card, or has replicas that are not placed.
        refused: {type: boolean, default: false}
        unneeded:
          $ref: "#/components/schemas/Count"
          description: Assigned replicas that autoscaling does not want now. They hold no GPU.
    Reply:
      type: object
      required: [workloads]
      properties:
        workloads:
          type: array
          description: The whole desired state. The borrowers of a workload not listed are drained.
          maxItems: 500
          items: {$ref: "#/components/schemas/Workload"}
    Workload:
      type: object
      description: >-
        A name and an InferenceWorkload's spec, whose CRD has the rules for each field. An entry
        that breaks them is refused alone, but one without a name fails the sync.
      required: [name]
      properties:
        name: {type: string, pattern: "^[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?$"}
        model: {type: string, description: Refused if it is absent or does not match --allow-model.}
        servedNames:
          type: array
          description: Refused unless allowFields names it and each matches --allow-model.
          items: {type: string}
        engine:
          type: string
          description: Refused unless allowFields names it.
          enum: [vllm, sglang, custom]
        customEngine: {type: object, description: Refused unless allowFields names it.}
        replicas:
          type: integer
          description: In this cluster. With 0, the cluster only reports how many would fit.
          minimum: 0
          maximum: 100000
          default: 1
        totalReplicas:
          type: integer
          description: >-
            Over all clusters. A staged rollout is complete once enabledReplicas reaches it,
            and a cluster whose pools are closed prefetches for that many. Default: replicas.
        pool: {type: string}
        profile: {type: string, description: An InferenceProfile of the cluster's own.}
        qos: {type: string, enum: [low, medium, high, critical]}
        gpus: {type: integer, minimum: 1, maximum: 64}
        allocations: {type: array, items: {type: object}}
        resources: {type: object}
        isolation: {type: string, enum: [shared, soft, hard, partitioned]}
        gpuModel: {type: string}
        vendor: {type: string}
        image: {type: string, description: Refused unless the operator's settings allow it.}
        args:
          type: array
          description: Refused unless the operator's settings allow them.
          items: {type: string}
        env:
          type: array
          description: Refused unless the operator's settings allow it.
          items: {type: object}
        cpu: {type: [string, integer]}
        memory: {type: [string, integer]}
        startupTimeout: {type: string}
        rollout: {type: object}
        autoscaling: {type: object}
        podTemplate:
          type: object
          description: >-
            Refused unless allowFields names it, and the operator's settings allow its images and
            the engine's variables.
