groups:
  - name: shardkeep
    rules:
      - record: job:shardkeep_failed:max
        expr: max by (namespace, job_name) (shardkeep_job_failed)

      - alert: ShardkeepJobStalled
        expr: |
          sum by (namespace, job_name) (
            increase(shardkeep_steps_total{outcome="committed"}[5m])
            * on (job, instance) group_left (job_name) shardkeep_worker_info
          ) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_name }} has committed no step for minutes.
          description: "`shardkeep status` shows whom it waits for, and its recent events."

      # For an hour, since the coordinator remembers a job until its name is used again.
      - alert: ShardkeepJobFailed
        expr: job:shardkeep_failed:max == 1 unless job:shardkeep_failed:max offset 1h == 1
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_name }} has stopped short of its end.
          description: "`shardkeep status` has the cause."

      - alert: ShardkeepCoordinatorDown
        expr: |
          max by (namespace, job) (last_over_time(shardkeep_coordinator_info[1h]))
          unless on (namespace, job) shardkeep_coordinator_info
          and on (namespace, job) up
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The coordinator of {{ $labels.job }} does not answer.
          description: Its jobs train on, but cannot outlive a fault. Look at its pod or host.

      # The slowest rank is the one that waits least for the others.
      - alert: ShardkeepStraggler
        expr: |
          (
            max by (namespace, job_name) (rank:shardkeep_peer_wait:ratio)
            - on (namespace, job_name) group_right
            bottomk by (namespace, job_name) (1, rank:shardkeep_peer_wait:ratio)
          ) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Rank {{ $labels.rank }} holds job {{ $labels.job_name }} up.
          description: >-
            Others wait for it {{ $value | humanizePercentage }} of the time. Look at its host, or
            let it go: delete its pod, or elsewhere use `shardkeep drain`.

      - alert: ShardkeepRedundancyLost
        expr: max by (namespace, job_name) (shardkeep_job_unprotected_shards) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_name }} has shards without a twin on another host.
          description: One more loss sends it back to its checkpoint. Replace or add a member.

      - alert: ShardkeepCheckpointOld
        expr: |
          time() - max by (namespace, job_name) (
            shardkeep_checkpoint_timestamp_seconds
            * on (job, instance) group_left (job_name) shardkeep_worker_info
          ) > 2 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The last checkpoint of job {{ $labels.job_name }} is over two hours old.
          description: Look for a full disk in its log, or lower checkpoint_every.

      - alert: ShardkeepCheckpointFailing
        expr: |
          sum by (namespace, job_name) (
            increase(shardkeep_checkpoint_failures_total[30m])
            * on (job, instance) group_left (job_name) shardkeep_worker_info
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_name }} could not write a checkpoint.
          description: Its log has the reason.

      - record: rank:shardkeep_peer_wait:ratio
        expr: |
          sum by (namespace, job_name, rank) (
            rate(shardkeep_stage_peer_wait_seconds_total[5m])
            * on (job, instance) group_left (job_name, rank) shardkeep_worker_info
          )
