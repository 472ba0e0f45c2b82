apiVersion: 1
providers:
  - name: Shardkeep
    type: file
    options: {path: /dashboards}
