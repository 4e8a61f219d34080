# For a Prometheus on the host of `coppice up`, whose metrics.listen is this target.
global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: coppice
    static_configs:
      - targets: ["127.0.0.1:7424"]
