# For a Prometheus on the network of compose.metrics.yaml, with monitoring/alerts.yml beside this file.
global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: coppice
    static_configs:
      - targets: [credentials:7424, control-snapshotter:7424, scheduler:7424, edge:7424]
      - targets: [node:7424, gateway:7424, snapshotter:7424]
      # - targets: [node-2:7424, gateway-2:7424, snapshotter-2:7424]
