# Each scheduler gives the same figures for nodes and organisations, hence the max.
groups:
  - name: coppice
    rules:
      - alert: CoppiceServiceDown
        expr: coppice_service_up == 0 or up{job="coppice"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.service "Coppice" }} on {{ $labels.instance }} does not answer. See its log.'

      - alert: CoppiceDatabaseDown
        expr: coppice_database_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The scheduler on {{ $labels.instance }} cannot reach Redis, so its calls fail.

      - alert: CoppiceNodeNotReady
        expr: max by (node) (coppice_node_ready) == 0 unless max by (node) (coppice_node_draining) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Node {{ $labels.node }} takes no sandboxes. `coppice node ls` says why.

      - alert: CoppiceDiskLow
        expr: max by (node) ((coppice_node_disk_free_bytes - coppice_node_disk_reserve_bytes) / coppice_node_disk_size_bytes) < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} is within a tenth of its volume of refusing sandboxes.

      - alert: CoppiceSnapshotsOverdue
        expr: max by (node) (coppice_snapshot_overdue_seconds) > 600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Work on node {{ $labels.node }} is not reaching storage, and would be lost with the node.

      - alert: CoppiceOperationsFailing
        expr: |
          sum by (operation) (increase(coppice_operations_total{outcome="failed"}[10m])) > 3
          and
          sum by (operation) (rate(coppice_operations_total{outcome="failed"}[10m])) > 0.05 * sum by (operation) (rate(coppice_operations_total[10m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than one {{ $labels.operation }} in twenty fails. `coppice events` says why.

      - alert: CoppiceCreatesSlow
        expr: histogram_quantile(0.95, sum by (le) (rate(coppice_operation_duration_seconds_bucket{operation="create"}[10m]))) > 2.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: More than one create in twenty takes over 2.5 seconds. See the pool's misses and the nodes' load.
