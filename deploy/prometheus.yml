# Scrapes the workers that targets.json, beside this file, lists. To write that for the newest job:
#
#   shardkeep status --json | jq '[{targets: [.members[].metrics_address]}]' > targets.json
scrape_configs:
  - job_name: shardkeep
    scrape_interval: 5s
    file_sd_configs:
      - files: [targets.json]
