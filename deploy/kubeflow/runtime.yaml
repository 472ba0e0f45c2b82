# A runtime for Kubeflow Trainer 2. Each TrainJob gets a coordinator of its own, and gives its
# script as spec.trainer.args. docs/kubernetes.md says which Secret its namespace needs.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: shardkeep
  labels: {trainer.kubeflow.org/framework: shardkeep}
spec:
  mlPolicy:
    numNodes: 1
    torch: {}  # It sets the variables that begin with PET_.
  template:
    spec:
      network: {publishNotReadyAddresses: true}
      successPolicy: {operator: All, targetReplicatedJobs: [node]}
      replicatedJobs:
        - name: coordinator
          template:
            spec:
              template:
                spec:
                  restartPolicy: OnFailure
                  enableServiceLinks: false
                  containers:
                    - name: coordinator
                      image: shardkeep:0.1.0
                      command:
                        - shardkeep-coordinator
                        - --listen=0.0.0.0:7470
                        - --metrics-port=7471
                        - --state=/state/state.db
                      env:
                        - name: SHARDKEEP_TOKEN
                          valueFrom: {secretKeyRef: {name: shardkeep, key: token}}
                      resources:
                        requests: {cpu: 250m, memory: 256Mi}
                      volumeMounts: [{name: state, mountPath: /state}]
                  volumes: [{name: state, emptyDir: {}}]
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              backoffLimitPerIndex: 20
              maxFailedIndexes: 0
              podReplacementPolicy: TerminatingOrFailed
              template:
                spec:
                  restartPolicy: Never
                  enableServiceLinks: false
                  terminationGracePeriodSeconds: 120
                  containers:
                    - name: node
                      image: shardkeep:0.1.0
                      command:
                        - sh
                        - -c
                        - |
                          gpus=`nvidia-smi -L 2>/dev/null | grep -c ^GPU`
                          [ "$gpus" = 0 ] || export SHARDKEEP_DEVICE=cuda
                          [ "$PET_NPROC_PER_NODE" != auto ] || PET_NPROC_PER_NODE=$gpus
                          exec shardkeep run --nproc "$PET_NPROC_PER_NODE" --nnodes "$PET_NNODES" \
                            --node-rank "$PET_NODE_RANK" --job "$TRAIN_JOB" \
                            --run-id "$TRAIN_JOB" --join "$@"
                        - shardkeep
                      args: [/opt/shardkeep/examples/gpt.py, --resilient]
                      env:
                        - name: TRAIN_JOB
                          valueFrom:
                            fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}
                        - name: SHARDKEEP_COORDINATOR
                          value: $(TRAIN_JOB)-coordinator-0-0.$(TRAIN_JOB):7470
                        - name: SHARDKEEP_TOKEN
                          valueFrom: {secretKeyRef: {name: shardkeep, key: token}}
                        - name: SHARDKEEP_HOST
                          valueFrom: {fieldRef: {fieldPath: status.podIP}}
                        - name: SHARDKEEP_FAILURE_DOMAIN
                          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
                        - {name: SHARDKEEP_CONNECT_TIMEOUT, value: "600"}
                        - {name: SHARDKEEP_GRACE, value: "30"}
                      volumeMounts: [{name: shm, mountPath: /dev/shm}]
                  volumes: [{name: shm, emptyDir: {medium: Memory}}]
