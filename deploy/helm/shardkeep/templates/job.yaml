{{- if .Values.job.enabled }}
{{- $self := list . "job" }}
{{- $job := .Values.job }}
{{- $security := .Values.security }}
{{- $derivesToken := and $security.token.enabled (not $security.token.jobSecret) }}
{{- $resources := deepCopy $job.resources }}
{{- if eq $job.device "cuda" }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict $job.gpuResource $job.membersPerPod)) }}
{{- end }}
{{- with $job.rdma.resource }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict . $job.rdma.count)) }}
{{- end }}
{{- if and $job.hostNetwork .Values.coordinator.enabled .Values.networkPolicy.enabled (not .Values.networkPolicy.clients) }}
{{- fail "With job.hostNetwork the pods call from their nodes' addresses. List those as an ipBlock in networkPolicy.clients." }}
{{- end }}
{{- if and (eq $job.gang "coscheduling") (not $job.schedulerName) }}
{{- fail "With job.gang=coscheduling, set job.schedulerName to the scheduler that has that plugin." }}
{{- end }}
{{- $group := printf "%s-job" (include "shardkeep.name" .) }}
{{- $annotations := deepCopy $job.podAnnotations }}
{{- if eq $job.gang "volcano" }}
{{- $_ := set $annotations "scheduling.k8s.io/group-name" $group }}
{{- end }}
{{- if gt (int $job.minMembers) (int (mul $job.pods $job.membersPerPod)) }}
{{- fail "job.minMembers is more than job.pods times job.membersPerPod. Lower it." }}
{{- end }}
{{- if and $job.checkpoints.claim $job.checkpoints.url }}
{{- fail "Set only one of job.checkpoints.claim and job.checkpoints.url." }}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "shardkeep.metadata" $self | nindent 2 }}
    {{- with $job.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  completionMode: Indexed
  completions: {{ $job.pods }}
  parallelism: {{ $job.pods }}
  backoffLimitPerIndex: {{ $job.backoffLimitPerPod }}
  maxFailedIndexes: 0
  # A lost node's pod never finishes terminating. This also rules out a podFailurePolicy.
  podReplacementPolicy: TerminatingOrFailed
  template:
    metadata:
      # Without the version, since the template of a Job cannot change.
      labels:
        {{- include "shardkeep.selector" $self | nindent 8 }}
        {{- with $job.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
        {{- if eq $job.gang "coscheduling" }}
        scheduling.x-k8s.io/pod-group: {{ quote $group }}
        {{- end }}
      annotations: {{ toJson $annotations }}
    spec:
      {{- include "shardkeep.podSettings" (list . "job" $job) | nindent 6 }}
      {{- with $job.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with $job.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with $job.schedulerName | default (eq $job.gang "volcano" | ternary "volcano" "") }}
      schedulerName: {{ quote . }}
      {{- end }}
      {{- if $job.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      restartPolicy: Never
      terminationGracePeriodSeconds: {{ $job.terminationGracePeriod }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "shardkeep.selector" $self | nindent 14 }}
      {{- if $derivesToken }}
      # Only this container sees the secret that opens every job.
      initContainers:
        - name: token
          image: {{ include "shardkeep.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - shardkeep
            - token
            - --job={{ include "shardkeep.jobName" . }}
            - --token-file=/etc/shardkeep/secret/token
            - --output=/etc/shardkeep/token/token
          resources: {{ toJson $job.resources }}
          securityContext: {{ toJson $security.containerSecurityContext }}
          volumeMounts:
            - {name: shardkeep-secret, mountPath: /etc/shardkeep/secret, readOnly: true}
            - {name: shardkeep-token, mountPath: /etc/shardkeep/token}
      {{- end }}
      containers:
        # Workers and trainers share it, since a GPU is given to one container.
        - name: members
          image: {{ $job.image | default (include "shardkeep.image" .) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          workingDir: {{ quote $job.workingDir }}
          command:
            - shardkeep
            - run
            - --nproc={{ $job.membersPerPod }}
            - --nnodes={{ $job.pods }}
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --job=$(SHARDKEEP_JOB)
            - --run-id=$(SHARDKEEP_RUN_ID)
            # A pod's arguments may name its index. The run id keeps other Jobs' pods out.
            - --join
            - --device={{ $job.device }}
            - --replicas={{ $job.replicas }}
            {{- with $job.minMembers }}
            - --min-members={{ . }}
            {{- end }}
            - --metrics-port=9470
            - --peer-port=9570
            {{- range $job.flags }}
            - {{ quote . }}
            {{- end }}
          args:
            {{- range $job.command }}
            - {{ kindIs "string" . | ternary . (toJson .) | toJson }}
            {{- end }}
          env:
            - {name: SHARDKEEP_JOB, value: {{ include "shardkeep.jobName" . | quote }}}
            - {name: SHARDKEEP_COORDINATOR, value: {{ include "shardkeep.coordinator" . | quote }}}
            # The rest of the pod's grace period is for the save.
            - {name: SHARDKEEP_GRACE, value: {{ div $job.terminationGracePeriod 4 | max 1 | quote }}}
            # The coordinator's volume may take minutes to come.
            - {name: SHARDKEEP_CONNECT_TIMEOUT, value: "600"}
            - name: SHARDKEEP_RUN_ID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
            - name: SHARDKEEP_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: SHARDKEEP_FAILURE_DOMAIN
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- if $job.checkpoints.claim }}
            - {name: SHARDKEEP_CHECKPOINT_DIR, value: "/checkpoints/$(SHARDKEEP_JOB)"}
            {{- else if $job.checkpoints.url }}
            - {name: SHARDKEEP_CHECKPOINT_DIR, value: {{ $job.checkpoints.url | replace "$" "$$" | quote }}}
            {{- end }}
            # A pod sees all its node's cores, whatever it has asked for.
            - name: OMP_NUM_THREADS
              value: {{ include "shardkeep.threads" $job | quote }}
            {{- include "shardkeep.commonEnv" . | nindent 12 }}
            {{- range $job.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            {{- range until (int $job.membersPerPod) }}
            - {name: metrics-{{ . }}, containerPort: {{ add 9470 . }}}
            {{- end }}
          # There is no liveness probe: leases find a frozen process, and `run` replaces it alone.
          readinessProbe:
            httpGet: {path: /ready, port: metrics-0}
            periodSeconds: 5
            timeoutSeconds: 3
          resources: {{ toJson $resources }}
          securityContext: {{ toJson $security.containerSecurityContext }}
          volumeMounts:
            - {name: shardkeep-tmp, mountPath: /tmp}
            - {name: shardkeep-home, mountPath: /home/shardkeep}
            - {name: shardkeep-shm, mountPath: /dev/shm}
            {{- if $job.checkpoints.claim }}
            - {name: shardkeep-checkpoints, mountPath: /checkpoints}
            {{- end }}
            {{- include "shardkeep.credentialMounts" . | trim | nindent 12 }}
            {{- range $job.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: shardkeep-tmp, emptyDir: {}}
        - {name: shardkeep-home, emptyDir: {}}
        - name: shardkeep-shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote $job.sharedMemory }}}
        {{- with $job.checkpoints.claim }}
        - {name: shardkeep-checkpoints, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- if $derivesToken }}
        {{- include "shardkeep.secretVolume" (list "secret" (include "shardkeep.tokenSecret" .)) | nindent 8 }}
        - {name: shardkeep-token, emptyDir: {medium: Memory}}
        {{- else if $security.token.enabled }}
        {{- include "shardkeep.secretVolume" (list "token" $security.token.jobSecret) | nindent 8 }}
        {{- end }}
        {{- if $security.tls.enabled }}
        {{- include "shardkeep.secretVolume" (list "tls" (include "shardkeep.tlsSecret" $self)) | nindent 8 }}
        {{- end }}
        {{- range $job.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- if $job.gang }}
---
apiVersion: {{ eq $job.gang "volcano" | ternary "scheduling.volcano.sh/v1beta1" "scheduling.x-k8s.io/v1alpha1" }}
kind: PodGroup
metadata:
  {{- include "shardkeep.metadata" $self | nindent 2 }}
spec:
  minMember: {{ $job.pods }}
{{- end }}
{{- if $job.disruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "shardkeep.metadata" $self | nindent 2 }}
spec:
  {{- $mayShrink := and (gt (int $job.minMembers) 0) (le (int $job.minMembers) (int (mul (sub $job.pods 1) $job.membersPerPod))) }}
  # A Job has no scale to take maxUnavailable from. Without twins, no pod can be spared.
  minAvailable: {{ sub $job.pods (ternary 1 0 (and (gt (int $job.pods) 1) (or (gt (int $job.replicas) 0) $mayShrink))) }}
  # A pod that is not ready may still hold the last copy of a shard.
  unhealthyPodEvictionPolicy: IfHealthyBudget
  selector:
    matchLabels:
      {{- include "shardkeep.selector" $self | nindent 6 }}
{{- end }}
{{- end }}
