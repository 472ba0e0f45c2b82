# A job that waits in the queue of queue.yaml, saves when it is preempted, and later resumes.
job:
  labels: {kueue.x-k8s.io/queue-name: gpus}
  checkpoints: {url: s3://my-bucket/run-1}
  terminationGracePeriod: 300
  pods: 4
  membersPerPod: 8
  device: cuda
  rdma: {resource: rdma/hca}
  resources:
    requests: {cpu: 64, memory: 512Gi}
