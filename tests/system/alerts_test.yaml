# For `promtool test rules`. Each alert is seen quiet and firing.
rule_files: [../../deploy/chart/files/alerts.yaml]
tests:
  - name: a drain is stuck once a forced delete should have ended it
    interval: 1m
    input_series:
      - {series: 'gpupoold_drain_overdue_seconds{pod="a"}', values: 0 4 4 0 20 80 140}
      - {series: 'gpupoold_drain_overdue_seconds{pod="standby"}', values: 0x6}
    alert_rule_test:
      - {alertname: GpupooldDrainStuck, eval_time: 2m}
      - alertname: GpupooldDrainStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: A borrower still holds its GPUs 1m 20s after its grace period.}

  - name: one forced delete is told, and then forgotten
    interval: 1m
    input_series:
      - {series: 'gpupoold_forced_deletes_total{pod="a", pool="night"}', values: 0 0 1x30}
    alert_rule_test:
      - {alertname: GpupooldDrainForced, eval_time: 1m}
      - alertname: GpupooldDrainForced
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, pool: night}
            exp_annotations:
              summary: A borrower of pool night was force-deleted, and its process may still hold a GPU.
      - {alertname: GpupooldDrainForced, eval_time: 20m}

  - name: a tenant may wait out a grace period, but not two
    interval: 1m
    input_series:
      - {series: 'gpupoold_tenant_waiting_seconds{pod="a"}', values: 35 35 35 10 70 130}
    alert_rule_test:
      - {alertname: GpupooldTenantKeptWaiting, eval_time: 2m}
      - alertname: GpupooldTenantKeptWaiting
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: A tenant has waited 2m 10s behind a borrower.}

  - name: a hand-over is quiet, but standbys alone and no operator at all are not
    interval: 1m
    input_series:
      - {series: 'gpupoold_leader{pod="a"}', values: 1 0 0 0 0 0 0 0 stale}
      - {series: 'gpupoold_leader{pod="b"}', values: 0 0 1 1 0 0 0 0 stale}
    alert_rule_test:
      - {alertname: GpupooldNoLeader, eval_time: 3m}
      - alertname: GpupooldNoLeader
        eval_time: 6m
        exp_alerts: &no-leader
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No operator leads, so only kube-scheduler's own preemption gives GPUs back.
      - {alertname: GpupooldNoLeader, eval_time: 15m, exp_alerts: *no-leader}

  - name: a round may fail once, and requests may be retried, but rounds that go on failing are told through restarts
    interval: 1m
    input_series:
      - {series: 'gpupoold_queue_retries_total{pod="a", queue="lending"}', values: 0 1 1 1 40 15 50}
      - {series: 'gpupoold_queue_retries_total{pod="a", queue="drains"}', values: 0+100x6}
    alert_rule_test:
      - {alertname: GpupooldRoundFailing, eval_time: 3m}
      - alertname: GpupooldRoundFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, queue: lending}
            exp_annotations: {summary: The operator's lending rounds keep failing; its log has the error.}

  - name: a stale watch names its replica and resource
    interval: 1m
    input_series:
      - {series: 'gpupoold_watch_age_seconds{instance="a", resource="pods"}', values: 9 9 69 129}
      - {series: 'gpupoold_watch_age_seconds{instance="a", resource="nodes"}', values: 9x3}
    alert_rule_test:
      - {alertname: GpupooldWatchStale, eval_time: 2m}
      - alertname: GpupooldWatchStale
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, resource: pods}
            exp_annotations: {summary: a has not heard of pods for 2m 9s.}

  - name: an invalid pool keeps its alert through a hand-over
    interval: 1m
    input_series:
      - {series: 'gpupoold_pool_phase{pod="a", pool="night", phase="Invalid"}', values: 1 1 1 stale}
      - {series: 'gpupoold_pool_phase{pod="b", pool="night", phase="Invalid"}', values: _ _ _ 1 1 1}
      - {series: 'gpupoold_pool_phase{pod="b", pool="day", phase="Invalid"}', values: 0x5}
      - {series: 'gpupoold_pool_phase{pod="b", pool="day", phase="Active"}', values: 1x5}
    alert_rule_test:
      - {alertname: GpupooldPoolInvalid, eval_time: 4m}
      - alertname: GpupooldPoolInvalid
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, pool: night}
            exp_annotations:
              summary: Pool night is invalid and lends nothing; its Ready condition says why.

  - name: a pause of days is told through a restart, and no longer once it is lifted
    interval: 1m
    input_series:
      - {series: 'gpupoold_pool_paused_seconds{pod="a", pool="night"}', values: 259140+60x2 stale}
      - {series: 'gpupoold_pool_paused_seconds{pod="b", pool="night"}', values: _ _ _ _ _ _ 259500 0}
      - {series: 'gpupoold_pool_paused_seconds{pod="b", pool="day"}', values: 0+60x7}
    alert_rule_test:
      - {alertname: GpupooldPoolPausedForDays, eval_time: 1m}
      - alertname: GpupooldPoolPausedForDays
        eval_time: 2m
        exp_alerts: &paused
          - exp_labels: {severity: warning, pool: night}
            exp_annotations: {summary: "Pool night has been paused for 3d 0h 1m 0s, and lends nothing."}
      - {alertname: GpupooldPoolPausedForDays, eval_time: 5m, exp_alerts: *paused}
      - {alertname: GpupooldPoolPausedForDays, eval_time: 7m}

  - name: a lost control plane is told before borrowers drain, and stays told after
    interval: 1m
    input_series:
      - {series: 'gpupoold_connection{pod="a", state="Connected"}', values: 1 0 1 1 0x12}
      - {series: 'gpupoold_connection{pod="a", state="Degraded"}', values: 0 1 0 0 1x9 0 0}
      - {series: 'gpupoold_connection{pod="a", state="Draining"}', values: 0x13 1 1}
    alert_rule_test:
      - {alertname: GpupooldDisconnected, eval_time: 4m}
      - alertname: GpupooldDisconnected
        eval_time: 7m
        exp_alerts: &disconnected
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Syncs with the control plane fail, and all borrowers drain at the disconnect timeout.
      - {alertname: GpupooldDisconnected, eval_time: 14m, exp_alerts: *disconnected}

  - name: a workload may load or wait for GPUs, but not stay down
    interval: 1m
    input_series:
      - {series: 'gpupoold_workload_down{pod="a", workload="broken"}', values: 1x10 stale}
      - {series: 'gpupoold_workload_down{pod="b", workload="broken"}', values: _x11 1x30}
      - {series: 'gpupoold_workload_down{pod="a", workload="slow"}', values: 1x20 0x20}
      - {series: 'gpupoold_workload_down{pod="a", workload="closed"}', values: 0x40}
    alert_rule_test:
      - {alertname: GpupooldNoReadyReplica, eval_time: 20m}
      - alertname: GpupooldNoReadyReplica
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, workload: broken}
            exp_annotations: {summary: "Workload broken has no ready replica, and not for lack of idle GPUs."}

  - name: a halted rollout is told while an earlier spec serves
    interval: 1m
    input_series:
      - {series: 'gpupoold_workload_rollout_halted{workload="chat"}', values: 1x20}
      - {series: 'gpupoold_workload_replicas{workload="chat", state="ready"}', values: 3x20}
      - {series: 'gpupoold_workload_rollout_halted{workload="closed"}', values: 1x20}
      - {series: 'gpupoold_workload_replicas{workload="closed", state="ready"}', values: 0x20}
    alert_rule_test:
      - {alertname: GpupooldRolloutHalted, eval_time: 14m}
      - alertname: GpupooldRolloutHalted
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, workload: chat}
            exp_annotations: {summary: "The changed spec of workload chat fails, so an earlier one still serves."}

  - name: a webhook may restart, but not stay down
    interval: 1m
    input_series:
      - {series: 'gpupoold_workload_failure{workload="chat", reason="FailedCreate"}', values: 1x4 0 1x20}
      - {series: 'gpupoold_workload_failure{workload="code", reason="Unhealthy"}', values: 1x25}
    alert_rule_test:
      - {alertname: GpupooldPodsRefused, eval_time: 15m}
      - alertname: GpupooldPodsRefused
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, workload: chat, reason: FailedCreate}
            exp_annotations: {summary: Pods of workload chat do not reach a node (FailedCreate).}

  - name: 503s are told unless the model only lacks GPUs, or has just got them
    interval: 1m
    input_series:
      - {series: 'gpupoold_gateway_unavailable_total{job="gateway", model="broken", code="no_replica"}', values: 0+60x20}
      - {series: 'gpupoold_gateway_requests_total{job="gateway", model="broken", outcome="refused"}', values: 0+60x20}
      - {series: 'gpupoold_workload_replicas{job="operator", model="broken", state="ready"}', values: 0x20}
      - {series: 'gpupoold_workload_down{job="operator", model="broken"}', values: 1x20}
      - {series: 'gpupoold_gateway_unavailable_total{job="gateway", model="closed", code="no_replica"}', values: 0+60x20}
      - {series: 'gpupoold_gateway_requests_total{job="gateway", model="closed", outcome="refused"}', values: 0+60x20}
      - {series: 'gpupoold_workload_replicas{job="operator", workload="closed", model="closed", state="ready"}', values: 0x20}
      - {series: 'gpupoold_workload_down{job="operator", workload="closed", model="closed"}', values: 0x20}
      - {series: 'gpupoold_workload_other_names{job="operator", workload="closed", model="adapter"}', values: 1x20}
      - {series: 'gpupoold_gateway_unavailable_total{job="gateway", model="adapter", code="no_replica"}', values: 0+60x20}
      - {series: 'gpupoold_gateway_requests_total{job="gateway", model="adapter", outcome="refused"}', values: 0+60x20}
      - {series: 'gpupoold_gateway_unavailable_total{job="gateway", model="loading", code="no_replica"}', values: 0+60x12 720x8}
      - {series: 'gpupoold_gateway_requests_total{job="gateway", model="loading", outcome="refused"}', values: 0+60x12 720x8}
      - {series: 'gpupoold_workload_replicas{job="operator", model="loading", state="ready"}', values: 0x12 1x8}
      - {series: 'gpupoold_workload_down{job="operator", model="loading"}', values: 0x2 1x9 0x8}
      - {series: 'gpupoold_gateway_unavailable_total{job="gateway", model="busy", code="overloaded"}', values: 0+1x20}
      - {series: 'gpupoold_gateway_requests_total{job="gateway", model="busy", outcome="completed"}', values: 0+600x20}
      - {series: 'gpupoold_gateway_unavailable_total{job="gateway", model="unknown", code="overloaded"}', values: 0+30x20}
      - {series: 'gpupoold_gateway_unavailable_total{job="gateway", model="unknown", code="no_replica"}', values: 0+30x20}
      - {series: 'gpupoold_gateway_requests_total{job="gateway", model="unknown", outcome="refused"}', values: 0+60x20}
    alert_rule_test:
      - {alertname: GpupooldGatewayUnavailable, eval_time: 10m}
      - alertname: GpupooldGatewayUnavailable
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: gateway, model: broken, code: no_replica}
            exp_annotations: {summary: 100% of the requests for broken get 503 no_replica.}
          - exp_labels: {severity: warning, job: gateway, model: unknown, code: overloaded}
            exp_annotations: {summary: 50% of the requests for unknown get 503 overloaded.}

  - name: truncated streams count for each model, against all its requests
    interval: 1m
    input_series:
      - {series: 'gpupoold_gateway_requests_total{model="bad", outcome="completed"}', values: 0 75 150}
      - {series: 'gpupoold_gateway_requests_total{model="bad", outcome="truncated"}', values: 0 0 50}
      - {series: 'gpupoold_gateway_requests_total{model="ok", outcome="continued"}', values: 0 5000 9999}
      - {series: 'gpupoold_gateway_requests_total{model="ok", outcome="truncated"}', values: 0 0 1}
    alert_rule_test:
      - {alertname: GpupooldStreamsTruncated, eval_time: 1m}
      - alertname: GpupooldStreamsTruncated
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: 25% of the requests for bad were cut short.}

  - name: settings that the hub refuses are told
    interval: 1m
    input_series:
      - {series: gpupoold_hub_config_valid, values: 1 0x5}
    alert_rule_test:
      - {alertname: GpupooldHubSettingsInvalid, eval_time: 5m}
      - alertname: GpupooldHubSettingsInvalid
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The hub has refused its changed settings and still serves the earlier ones.

  - name: one gateway that refuses its settings, or counts alone, is told
    interval: 1m
    input_series:
      - {series: 'gpupoold_gateway_config_valid{pod="a"}', values: 1 0x5}
      - {series: 'gpupoold_gateway_config_valid{pod="b"}', values: 1x6}
      - {series: 'gpupoold_gateway_redis_up{pod="a"}', values: 1 0x5}
      - {series: 'gpupoold_gateway_redis_up{pod="b"}', values: 1x6}
    alert_rule_test:
      - {alertname: GpupooldGatewaySettingsInvalid, eval_time: 5m}
      - {alertname: GpupooldLimitsNotShared, eval_time: 5m}
      - alertname: GpupooldGatewaySettingsInvalid
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The gateway has refused its changed settings, and could not start again with them.
      - alertname: GpupooldLimitsNotShared
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A gateway cannot use Valkey or Redis, so it gives each team the whole of its limits.

  - name: a batch that catches up is quiet, and one that stays late is told
    interval: 1m
    input_series:
      - {series: 'gpupoold_batch_late_batches{pod="a", team="research"}', values: 0 2x20}
      - {series: 'gpupoold_batch_late_batches{pod="a", team="default"}', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: GpupooldBatchLate, eval_time: 15m}
      - alertname: GpupooldBatchLate
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, team: research}
            exp_annotations:
              summary: 2 of team research's batches will miss their completion window at their present rate.

  - name: a batch service that goes with work left is told, until another pod takes its place
    interval: 1m
    input_series:
      - {series: 'gpupoold_batch_batches{pod="a", status="in_progress"}', values: 2x14 stale}
      - {series: 'gpupoold_batch_batches{pod="a", status="validating"}', values: 1x14 stale}
      - {series: 'gpupoold_batch_batches{pod="b", status="in_progress"}', values: _x60 3x9 0x4 stale}
    alert_rule_test:
      - {alertname: GpupooldBatchDown, eval_time: 11m}
      - {alertname: GpupooldBatchDown, eval_time: 28m}
      - alertname: GpupooldBatchDown
        eval_time: 59m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The batch service is down or not scraped, and 3 of its batches had not ended."}
      - {alertname: GpupooldBatchDown, eval_time: 67m}
      - {alertname: GpupooldBatchDown, eval_time: 100m}  # that pod went with no work left

  - name: a batch service in a crash loop is down
    interval: 1m
    input_series:
      - {series: 'gpupoold_batch_batches{pod="a", status="in_progress"}', values: 2 stale _x4 2 stale _x4 2 stale _x4 2 stale}
    alert_rule_test:
      - alertname: GpupooldBatchDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The batch service is down or not scraped, and 2 of its batches had not ended."}

  - name: lines may wait for a GPU and a write may fail once, but writes that go on failing are told
    interval: 1m
    input_series:
      - {series: 'gpupoold_batch_retries_total{pod="a", reason="no_capacity"}', values: 0+100x50}
      - {series: 'gpupoold_batch_retries_total{pod="a", reason="storage"}', values: 0 1x19 2+1x14 16x14}
    alert_rule_test:
      - {alertname: GpupooldBatchNotStored, eval_time: 3m}
      - {alertname: GpupooldBatchNotStored, eval_time: 12m}
      - alertname: GpupooldBatchNotStored
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The batch service cannot store results, so batches do not advance."}
      - {alertname: GpupooldBatchNotStored, eval_time: 45m}
