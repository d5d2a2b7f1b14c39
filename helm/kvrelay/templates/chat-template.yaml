{{- with .Values.chatTemplate }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvrelay.name" $ }}-template
  labels: {{- include "kvrelay.labels" (list $ "router") | nindent 4 }}
data:
  chat_template.jinja: {{ toJson . }}
{{- end }}
