{{- with and (include "kvrelay.enabled" .) .Values.chatTemplate }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "kvrelay.metadata" (list $ "router" "-template") | nindent 2 }}
data:
  chat_template.jinja: {{ toJson . }}
{{- end }}
