# promtool test rules alerts_test.yml. Each case has a series that must fire, and one that must not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'coppice_service_up{service="gateway", instance="a"}', values: 1 0+0x10}
      - {series: 'coppice_service_up{service="node", instance="a"}', values: 1 1 1 0 0 1+0x6}
      - {series: 'up{job="coppice", instance="b"}', values: 0+0x10}
      - {series: 'up{job="other", instance="c"}', values: 0+0x10}
    alert_rule_test:
      - {alertname: CoppiceServiceDown, eval_time: 1m, exp_alerts: []}
      - alertname: CoppiceServiceDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, service: gateway, instance: a}
            exp_annotations: {summary: gateway on a does not answer. See its log.}
          - exp_labels: {severity: critical, job: coppice, instance: b}
            exp_annotations: {summary: Coppice on b does not answer. See its log.}

  - interval: 1m
    input_series:
      - {series: 'coppice_database_up{instance="a"}', values: 0+0x10}
      - {series: 'coppice_database_up{instance="b"}', values: 1+0x10}
    alert_rule_test:
      - alertname: CoppiceDatabaseDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "The scheduler on a cannot reach Redis, so its calls fail."}

  - interval: 1m
    input_series:
      - {series: 'coppice_node_ready{node="lost", instance="a"}', values: 0+0x10}
      - {series: 'coppice_node_draining{node="lost", instance="a"}', values: 0+0x10}
      - {series: 'coppice_node_ready{node="drained", instance="a"}', values: 0+0x10}
      - {series: 'coppice_node_draining{node="drained", instance="a"}', values: 1+0x10}
      - {series: 'coppice_node_ready{node="disputed", instance="a"}', values: 0+0x10}
      - {series: 'coppice_node_ready{node="disputed", instance="b"}', values: 1+0x10}
    alert_rule_test:
      - alertname: CoppiceNodeNotReady
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, node: lost}
            exp_annotations: {summary: Node lost takes no sandboxes. `coppice node ls` says why.}

  - interval: 1m
    input_series:
      - {series: 'coppice_node_disk_size_bytes{node="full"}', values: 1000+0x20}
      - {series: 'coppice_node_disk_reserve_bytes{node="full"}', values: 100+0x20}
      - {series: 'coppice_node_disk_free_bytes{node="full"}', values: 190+0x20}
      - {series: 'coppice_node_disk_size_bytes{node="roomy"}', values: 1000+0x20}
      - {series: 'coppice_node_disk_reserve_bytes{node="roomy"}', values: 100+0x20}
      - {series: 'coppice_node_disk_free_bytes{node="roomy"}', values: 210+0x20}
    alert_rule_test:
      - alertname: CoppiceDiskLow
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, node: full}
            exp_annotations: {summary: Node full is within a tenth of its volume of refusing sandboxes.}

  - interval: 1m
    input_series:
      - {series: 'coppice_snapshot_overdue_seconds{node="stuck"}', values: 0+60x30}
      - {series: 'coppice_snapshot_overdue_seconds{node="busy"}', values: 90+0x30}
    alert_rule_test:
      - {alertname: CoppiceSnapshotsOverdue, eval_time: 12m, exp_alerts: []}
      - alertname: CoppiceSnapshotsOverdue
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical, node: stuck}
            exp_annotations: {summary: "Work on node stuck is not reaching storage, and would be lost with the node."}

  - interval: 1m
    input_series:
      - {series: 'coppice_operations_total{operation="suspend", outcome="failed"}', values: 0+1x30}
      - {series: 'coppice_operations_total{operation="suspend", outcome="done"}', values: 0+9x30}
      - {series: 'coppice_operations_total{operation="create", outcome="failed"}', values: 0+1x30}
      - {series: 'coppice_operations_total{operation="create", outcome="done"}', values: 0+99x30}
      - {series: 'coppice_operations_total{operation="resize", outcome="failed"}', values: 0+0x12 1+0x17}
      - {series: 'coppice_operations_total{operation="resize", outcome="done"}', values: 0+0x30}
    alert_rule_test:
      - alertname: CoppiceOperationsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, operation: suspend}
            exp_annotations: {summary: More than one suspend in twenty fails. `coppice events` says why.}

  - interval: 1m
    input_series:
      - {series: 'coppice_operation_duration_seconds_bucket{operation="create", le="2.5"}', values: 0+10x30 308+8x39}
      - {series: 'coppice_operation_duration_seconds_bucket{operation="create", le="5"}', values: 0+10x70}
      - {series: 'coppice_operation_duration_seconds_bucket{operation="create", le="+Inf"}', values: 0+10x70}
    alert_rule_test:
      - {alertname: CoppiceCreatesSlow, eval_time: 30m, exp_alerts: []}
      - alertname: CoppiceCreatesSlow
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: More than one create in twenty takes over 2.5 seconds. See the pool's misses and the nodes' load.}
