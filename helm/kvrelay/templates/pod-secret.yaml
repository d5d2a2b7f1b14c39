{{- if and (include "kvrelay.enabled" .) .Values.podSecret.enabled (not .Values.podSecret.secret) }}
{{- $name := printf "%s-pods" (include "kvrelay.name" .) }}
{{- $installed := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict | values }}
apiVersion: v1
kind: Secret
metadata: {{- include "kvrelay.metadata" (list . "pod-secret" "-pods") | nindent 2 }}
data:
  {{ .Values.podSecret.key | quote }}: {{ first $installed | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
