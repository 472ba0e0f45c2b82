# Built from deploy/Dockerfile, and pushed to a registry of yours.
image:
  repository: shardkeep
  tag: ""  # By default the chart's version.
  pullPolicy: IfNotPresent
  pullSecrets: []  # Names of Secrets.

coordinator:
  enabled: true
  # HOST:PORT of another release's coordinator, if this one has none.
  address: ""
  # Listen on "[::]" in an IPv6 cluster.
  host: 0.0.0.0
  # Seconds within which a frozen or vanished pod is noticed.
  lease: 10
  storage:
    size: 1Gi
    className: ""
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}  # By default it avoids the nodes of any job's pods.
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}

job:
  enabled: true
  name: ""  # By default the release's.
  # Your own image, with Shardkeep installed. By default the one above.
  image: ""
  # The script and its arguments. Quote fractions.
  command: [/opt/shardkeep/examples/gpt.py, --resilient, --steps, "100000", --batch, "32"]
  pods: 2
  membersPerPod: 1
  # With cuda, each member gets one of gpuResource.
  device: cpu
  gpuResource: nvidia.com/gpu
  # 1 gives each shard a twin, on another node if the job has one.
  replicas: 1
  # The job goes on with this many members while others are away. With 0 it waits for them.
  minMembers: 0
  # More flags for `shardkeep run`.
  flags: []
  # How often one pod is replaced, evictions included, before the job fails.
  backoffLimitPerPod: 20
  # Seconds for a pod to hand its shards over, or for the job to save. The script's own handler of
  # SIGTERM gets the first quarter.
  terminationGracePeriod: 120
  # Let voluntary evictions take one pod at a time, and only while all others hold their shards.
  disruptionBudget: true
  sharedMemory: 1Gi  # /dev/shm, for NCCL and data loaders.
  env: []
  # Where steps() saves and resumes, unless the script names a directory. Set one of the two.
  checkpoints:
    claim: ""  # A ReadWriteMany claim. The job gets a folder of its name there.
    url: ""  # Such as s3://bucket/run. Credentials come from serviceAccountName or from env.
  volumes: []
  volumeMounts: []
  # A job without checkpoints saves here as it stops. The default lasts only as long as the pod.
  workingDir: /home/shardkeep
  resources:
    requests: {cpu: "1", memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  serviceAccountName: ""
  runtimeClassName: ""
  labels: {}  # Of the Job itself, as for a queue.
  schedulerName: ""
  # Makes a PodGroup, so that all pods are placed or none: volcano, or coscheduling.
  gang: ""
  # The pods use their nodes' network, and so each needs a node of its own.
  hostNetwork: false
  rdma:
    resource: ""  # What your device plugin calls a card, such as rdma/hca.
    count: 1  # For each pod.

security:
  token:
    enabled: true
    # A Secret whose key `token` is the coordinator's secret. By default the chart makes one.
    secret: ""
    # A Secret whose key `token` is this job's alone, for a namespace that must not have the other.
    jobSecret: ""
  tls:
    enabled: true
    # Secrets with ca.crt, tls.crt and tls.key, as cert-manager writes them. By default the chart
    # makes them, under an authority that the coordinator's release keeps.
    coordinatorSecret: ""
    jobSecret: ""
  # Must be true to run with neither.
  insecure: false
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  containerSecurityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach gRPC, beside this namespace's own Shardkeep pods.
  clients: []
  # Those that may read metrics.
  scrapers:
    - podSelector: {}  # The release's own namespace.
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}

monitoring:
  podMonitor: false  # These two need the Prometheus Operator.
  rules: false
  dashboards: false  # A ConfigMap for Grafana's sidecar.
  interval: 15s
  # By which your Prometheus selects monitors and rules.
  labels: {}
