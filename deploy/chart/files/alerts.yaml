# Only the leader acts, and it changes, so `without (instance, pod)` makes one series of them all.
groups:
  - name: gpupoold
    rules:
      - alert: GpupooldDrainStuck
        expr: max without (instance, pod) (gpupoold_drain_overdue_seconds) > 15
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A borrower still holds its GPUs {{ $value | humanizeDuration }} after its grace period.
      - alert: GpupooldDrainForced
        expr: sum without (instance, pod) (increase(gpupoold_forced_deletes_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A borrower of pool {{ $labels.pool }} was force-deleted, and its process may still hold a GPU.
      - alert: GpupooldTenantKeptWaiting
        expr: max without (instance, pod) (gpupoold_tenant_waiting_seconds) > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A tenant has waited {{ $value | humanizeDuration }} behind a borrower.
      - alert: GpupooldNoLeader
        expr: max without (instance, pod) (gpupoold_leader) == 0 or absent(gpupoold_leader)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No operator leads, so only kube-scheduler's own preemption gives GPUs back.
      - alert: GpupooldRoundFailing
        # These two queues send no request, and a round that fails is tried again within a second.
        expr: sum without (instance, pod) (increase(gpupoold_queue_retries_total{queue=~"lending|reclaim"}[5m])) > 20
        labels: {severity: critical}
        annotations:
          summary: The operator's {{ $labels.queue }} rounds keep failing; its log has the error.
      - alert: GpupooldWatchStale
        expr: gpupoold_watch_age_seconds > 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not heard of {{ $labels.resource }} for {{ $value | humanizeDuration }}."
      - alert: GpupooldPoolInvalid
        expr: max without (instance, pod, phase) (gpupoold_pool_phase{phase="Invalid"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} is invalid and lends nothing; its Ready condition says why.
      - alert: GpupooldPoolPausedForDays
        # The last value bridges a restart, and `min` lets a new pod overrule one that is gone.
        expr: min without (instance, pod) (last_over_time(gpupoold_pool_paused_seconds[10m])) > 3 * 86400
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} has been paused for {{ $value | humanizeDuration }}, and lends nothing.
      - alert: GpupooldDisconnected
        expr: max without (instance, pod, state) (gpupoold_connection{state=~"Degraded|Draining"}) == 1
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: Syncs with the control plane fail, and all borrowers drain at the disconnect timeout.
      - alert: GpupooldNoReadyReplica
        # Longer than the default startupTimeout, since a replica that loads is not ready either.
        expr: max without (instance, pod) (gpupoold_workload_down) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Workload {{ $labels.workload }} has no ready replica, and not for lack of idle GPUs.
      - alert: GpupooldRolloutHalted
        expr: |
          max without (instance, pod) (gpupoold_workload_rollout_halted) == 1
            and max without (instance, pod, state) (gpupoold_workload_replicas{state="ready"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The changed spec of workload {{ $labels.workload }} fails, so an earlier one still serves.
      - alert: GpupooldPodsRefused
        expr: max without (instance, pod) (gpupoold_workload_failure{reason!="Unhealthy"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pods of workload {{ $labels.workload }} do not reach a node ({{ $labels.reason }}).
      - alert: GpupooldGatewayUnavailable
        # A model whose workloads all lack idle GPUs, or want no replica, is expected to have none.
        # It then has the default startupTimeout to load one.
        expr: |
          (
            sum without (instance, pod) (rate(gpupoold_gateway_unavailable_total{code!="no_replica"}[5m]))
            or sum without (instance, pod) (rate(gpupoold_gateway_unavailable_total{model!="unknown"}[5m]))
              unless on (model) min_over_time((
                max by (model) (gpupoold_workload_replicas{state="ready"}) + max by (model) (gpupoold_workload_down)
              )[20m:1m]) == 0
              unless on (model) min_over_time((
                max by (model) (gpupoold_workload_other_names * on (workload) group_left () (
                  max by (workload) (gpupoold_workload_replicas{state="ready"}) + max by (workload) (gpupoold_workload_down)
                ))
              )[20m:1m]) == 0
          )
            / ignoring (code) group_left sum without (instance, pod, outcome) (rate(gpupoold_gateway_requests_total[5m]))
            > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} get 503 {{ $labels.code }}."
      - alert: GpupooldStreamsTruncated
        expr: |
          sum without (instance, pod, outcome) (increase(gpupoold_gateway_requests_total{outcome="truncated"}[15m]))
            / sum without (instance, pod, outcome) (increase(gpupoold_gateway_requests_total[15m]))
            > 0.001
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} were cut short."
      - alert: GpupooldHubSettingsInvalid
        expr: gpupoold_hub_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The hub has refused its changed settings and still serves the earlier ones.
      - alert: GpupooldGatewaySettingsInvalid
        expr: min without (instance, pod) (gpupoold_gateway_config_valid) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The gateway has refused its changed settings, and could not start again with them.
      - alert: GpupooldLimitsNotShared
        expr: min without (instance, pod) (gpupoold_gateway_redis_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A gateway cannot use Valkey or Redis, so it gives each team the whole of its limits.
      - alert: GpupooldBatchLate
        expr: max without (instance, pod) (gpupoold_batch_late_batches) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of team {{ $labels.team }}'s batches will miss their completion window at their present rate."
      - alert: GpupooldBatchDown
        # A service that is down cannot say that a batch is late. One in a crash loop is
        # scraped now and then, so it counts as up only if it was for most of the time.
        expr: |
          last_over_time(sum without (instance, pod, status) (gpupoold_batch_batches)[1d:1m]) > 0
            unless count_over_time(sum without (instance, pod, status) (gpupoold_batch_batches)[10m:1m]) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The batch service is down or not scraped, and {{ $value }} of its batches had not ended.
      - alert: GpupooldBatchNotStored
        expr: sum without (instance, pod, reason) (increase(gpupoold_batch_retries_total{reason="storage"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The batch service cannot store results, so batches do not advance.
