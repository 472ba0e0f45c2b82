{{- if .Values.coordinator.enabled }}
{{- $self := list . "coordinator" }}
{{- $coordinator := .Values.coordinator }}
{{- $security := .Values.security }}
apiVersion: v1
kind: Service
metadata:
  {{- include "shardkeep.metadata" $self | nindent 2 }}
spec:
  selector:
    {{- include "shardkeep.selector" $self | nindent 4 }}
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
    - {name: metrics, port: 7471, targetPort: metrics-0}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "shardkeep.metadata" $self | nindent 2 }}
spec:
  replicas: 1
  # It holds the jobs' membership, and nothing that is of use without them.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Retain}
  serviceName: {{ include "shardkeep.name" . }}-coordinator
  selector:
    matchLabels:
      {{- include "shardkeep.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "shardkeep.labels" $self | nindent 8 }}
        {{- with $coordinator.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{ toJson $coordinator.podAnnotations }}
    spec:
      {{- include "shardkeep.podSettings" (list . "coordinator" $coordinator) | nindent 6 }}
      containers:
        - name: coordinator
          image: {{ include "shardkeep.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - shardkeep-coordinator
            - --listen={{ $coordinator.host }}:7470
            - --metrics-port=7471
            - --state=/var/lib/shardkeep/state.db
            - --lease={{ $coordinator.lease }}
          env:
            {{- include "shardkeep.commonEnv" . | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: metrics-0, containerPort: 7471}
          readinessProbe:
            httpGet: {path: /ready, port: metrics-0}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /ready, port: metrics-0}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson $coordinator.resources }}
          securityContext: {{ toJson $security.containerSecurityContext }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/shardkeep}
            {{- include "shardkeep.credentialMounts" . | trim | nindent 12 }}
      volumes:
        {{- if $security.token.enabled }}
        {{- include "shardkeep.secretVolume" (list "token" (include "shardkeep.tokenSecret" .)) | nindent 8 }}
        {{- end }}
        {{- if $security.tls.enabled }}
        {{- include "shardkeep.secretVolume" (list "tls" (include "shardkeep.tlsSecret" $self)) | nindent 8 }}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $coordinator.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $coordinator.storage.size }}}
{{- end }}
