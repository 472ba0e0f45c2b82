{{- if and .Values.coordinator.enabled .Values.security.token.enabled (not .Values.security.token.secret) }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (include "shardkeep.tokenSecret" .) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "shardkeep.metadata" (list . "token") | nindent 2 }}
data:
  # An upgrade keeps it, as running jobs have tokens that were made from it.
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $existing | quote }}
{{- end }}
