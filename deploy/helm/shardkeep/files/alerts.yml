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

      # The workers report this, since a coordinator that is down or pending has no series.
      - alert: ShardkeepCoordinatorDown
        expr: |
          min by (namespace, job_name) (
            shardkeep_coordinator_silence_seconds
            * on (job, instance) group_left (job_name) shardkeep_worker_info
          ) > 300
        labels: {severity: critical}
        annotations:
          summary: The coordinator of {{ $labels.job_name }} does not answer.
          description: The job trains on, but cannot outlive a fault. Look at its pod or host.

      - alert: ShardkeepRankHangs
        expr: max by (namespace, job_name) (shardkeep_job_awaited_seconds) > 600
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_name }} has been waiting for one rank for ten minutes.
          description: "`shardkeep status` names it. It is restarted at the job's --timeout."

      - alert: ShardkeepStopIsSlow
        expr: max by (namespace, job_name) (shardkeep_job_stopping) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_name }} is stopping, and has not yet saved its state.
          description: Look at its disk or store, and do not kill it meanwhile.

      - alert: ShardkeepCheckpointIsSlow
        expr: |
          max by (namespace, job_name) (
            shardkeep_checkpoint_writing_seconds
            * on (job, instance) group_left (job_name) shardkeep_worker_info
          ) > 900
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_name }} has been writing one checkpoint for 15 minutes.
          description: Look at its disk or store. Training waits once the next one is due.

      - alert: ShardkeepReadersDropped
        expr: |
          max by (namespace, job_name) (
            increase(shardkeep_readers_dropped_total[30m])
            * on (job, instance) group_left (job_name) shardkeep_worker_info
          ) > 3
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_name }} keeps dropping subscribers.
          description: They are slow or have died. Training is not affected.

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
