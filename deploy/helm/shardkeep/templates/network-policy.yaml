{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- if .Values.coordinator.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "shardkeep.metadata" (list . "coordinator") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "shardkeep.selector" (list . "coordinator") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app.kubernetes.io/name: shardkeep}}
        {{- range $policy.clients }}
        - {{ toJson . }}
        {{- end }}
      ports: [{port: 7470}]
    {{- with $policy.scrapers }}
    - from: {{ toJson . }}
      ports: [{port: 7471}]
    {{- end }}
{{- end }}
{{- if .Values.job.enabled }}
{{- $last := sub .Values.job.membersPerPod 1 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "shardkeep.metadata" (list . "job") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "shardkeep.selector" (list . "job") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # NCCL and Gloo take any port, and nothing but this rule guards NCCL's.
    - from:
        - podSelector:
            matchLabels:
              {{- include "shardkeep.selector" (list . "job") | nindent 14 }}
    # For `shardkeep top` and `trace`.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: shardkeep, app.kubernetes.io/component: coordinator}
        {{- range $policy.clients }}
        - {{ toJson . }}
        {{- end }}
      ports: [{port: 9570, endPort: {{ add 9570 $last }}}]
    {{- with $policy.scrapers }}
    - from: {{ toJson . }}
      ports: [{port: 9470, endPort: {{ add 9470 $last }}}]
    {{- end }}
{{- end }}
{{- end }}
