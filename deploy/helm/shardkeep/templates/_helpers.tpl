{{/* Short enough for every suffix, and for the labels that controllers derive from it. */}}
{{- define "shardkeep.name" -}}
{{- if gt (len .Release.Name) 39 -}}
{{- printf "%s-%s" (.Release.Name | trunc 32 | trimSuffix ".") (.Release.Name | sha256sum | trunc 6) | replace "." "-" -}}
{{- else -}}
{{- .Release.Name | replace "." "-" -}}
{{- end -}}
{{- end -}}

{{- define "shardkeep.image" -}}
{{- printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
{{- end -}}

{{- define "shardkeep.jobName" -}}
{{- .Values.job.name | default .Release.Name -}}
{{- end -}}

{{- define "shardkeep.coordinator" -}}
{{- if .Values.coordinator.enabled -}}
{{- printf "%s-coordinator.%s.svc:7470" (include "shardkeep.name" .) .Release.Namespace -}}
{{- else -}}
{{- required "Without coordinator.enabled, set coordinator.address to another's HOST:PORT." .Values.coordinator.address -}}
{{- end -}}
{{- end -}}

{{- define "shardkeep.tokenSecret" -}}
{{- if and (not .Values.coordinator.enabled) (not .Values.security.token.secret) -}}
{{- fail "To use another release's coordinator, set security.token.secret or security.token.jobSecret." -}}
{{- end -}}
{{- .Values.security.token.secret | default (printf "%s-token" (include "shardkeep.name" .)) -}}
{{- end -}}

{{/* These three take (list $ "component"). */}}
{{- define "shardkeep.selector" -}}
app.kubernetes.io/name: shardkeep
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "shardkeep.labels" -}}
{{ include "shardkeep.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "shardkeep.metadata" -}}
name: {{ printf "%s-%s" (include "shardkeep.name" (first .)) (last .) | quote }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "shardkeep.labels" . | nindent 2 }}
{{- end -}}

{{/* Takes (list $ "component" values), where the last are .Values.job or .Values.coordinator. */}}
{{- define "shardkeep.podSettings" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
# A Service named shardkeep-... would set variables that are also our flags'.
enableServiceLinks: false
securityContext: {{ toJson $values.security.podSecurityContext }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with (last .).priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
{{- if (last .).affinity }}
affinity: {{ toJson (last .).affinity }}
{{- else }}
# A job cannot recover from the loss of a node that had its coordinator too.
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: shardkeep
              app.kubernetes.io/component: {{ eq (index . 1) "job" | ternary "coordinator" "job" }}
{{- end }}
{{- end -}}

{{- define "shardkeep.commonEnv" -}}
{{- $security := .Values.security -}}
{{- if not (or $security.token.enabled $security.tls.enabled $security.insecure) -}}
{{- fail "Anyone could read and change the jobs. Enable security.token or security.tls, or set security.insecure." -}}
{{- end -}}
- {name: SHARDKEEP_LOG_FORMAT, value: json}
{{- if $security.token.enabled }}
- {name: SHARDKEEP_TOKEN_FILE, value: /etc/shardkeep/token/token}
{{- end }}
{{- if $security.tls.enabled }}
- {name: SHARDKEEP_TLS_CA, value: /etc/shardkeep/tls/ca.crt}
- {name: SHARDKEEP_TLS_CERT, value: /etc/shardkeep/tls/tls.crt}
- {name: SHARDKEEP_TLS_KEY, value: /etc/shardkeep/tls/tls.key}
{{- end }}
{{- if $security.insecure }}
- {name: SHARDKEEP_INSECURE, value: "1"}
{{- end }}
{{- end -}}

{{- define "shardkeep.credentialMounts" -}}
{{- range list "token" "tls" }}
{{- if (get $.Values.security .).enabled }}
- {name: shardkeep-{{ . }}, mountPath: /etc/shardkeep/{{ . }}, readOnly: true}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes (list "volume" "secret"). */}}
{{- define "shardkeep.secretVolume" -}}
- name: shardkeep-{{ first . }}
  secret: {secretName: {{ last . | quote }}, defaultMode: 288}  # 0440
{{- end -}}

{{/* Takes (list $ "component"). */}}
{{- define "shardkeep.tlsSecret" -}}
{{- get (first .).Values.security.tls (printf "%sSecret" (last .)) | default (printf "%s-%s-tls" (include "shardkeep.name" (first .)) (last .)) -}}
{{- end -}}

{{/* Takes .Values.job. */}}
{{- define "shardkeep.threads" -}}
{{- $cpu := dig "limits" "cpu" (dig "requests" "cpu" 1 .resources) .resources | toString -}}
{{- $cores := divf (trimSuffix "m" $cpu) (hasSuffix "m" $cpu | ternary 1000 1) -}}
{{- divf $cores .membersPerPod | floor | max 1 -}}
{{- end -}}
