{{- $tls := .Values.security.tls }}
{{- $forCoordinator := and $tls.enabled .Values.coordinator.enabled (not $tls.coordinatorSecret) }}
{{- $forJob := and $tls.enabled .Values.job.enabled (not $tls.jobSecret) }}
{{- if and $tls.enabled .Values.job.enabled .Values.coordinator.enabled (ne $forCoordinator $forJob) }}
{{- fail "TLS needs both security.tls.coordinatorSecret and security.tls.jobSecret, or neither." }}
{{- end }}
{{- if or $forCoordinator $forJob }}
{{- /* The coordinator at NAME-coordinator.NAMESPACE.svc has the authority NAME-authority. */}}
{{- $name := include "shardkeep.coordinator" . | regexFind "^[^.:]*" | trimSuffix "-coordinator" }}
{{- $stored := lookup "v1" "Secret" .Release.Namespace (printf "%s-authority" $name) }}
{{- $days := 3650 }}
{{- $authority := "" }}
{{- if $stored }}
{{- $authority = buildCustomCert (get $stored.data "tls.crt") (get $stored.data "tls.key") }}
{{- else if $forCoordinator }}
{{- $authority = genCA "shardkeep" $days }}
{{- else }}
{{- fail (printf "TLS needs security.tls.jobSecret, as this namespace has no Secret %s-authority. If that coordinator does not use TLS, set security.tls.enabled=false." $name) }}
{{- end }}
{{- $holders := dict }}
{{- if $forJob }}
{{- $_ := set $holders "job" (list (printf "%s.job.shardkeep" (include "shardkeep.jobName" .))) }}
{{- end }}
{{- if $forCoordinator }}
{{- $_ := set $holders "coordinator" (list "coordinator.shardkeep" "admin.shardkeep") }}
# No pod mounts this. An upgrade keeps it, so that running jobs trust the renewed certificates.
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "shardkeep.metadata" (list . "authority") | nindent 2 }}
data:
  tls.crt: {{ b64enc $authority.Cert }}
  tls.key: {{ b64enc $authority.Key }}
{{- end }}
{{- range $component, $names := $holders }}
{{- $issued := genSignedCert $component nil $names $days $authority }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "shardkeep.metadata" (list $ (printf "%s-tls" $component)) | nindent 2 }}
data:
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $issued.Cert }}
  tls.key: {{ b64enc $issued.Key }}
{{- end }}
{{- end }}
