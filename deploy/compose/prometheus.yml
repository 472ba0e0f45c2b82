# For any coordinator with --metrics-port 7471: put its host in place of `coordinator`.
global:
  scrape_interval: 5s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: shardkeep-coordinator
    static_configs:
      - targets: ["coordinator:7471"]
  - job_name: shardkeep
    http_sd_configs:
      - url: http://coordinator:7471/targets
        refresh_interval: 5s
