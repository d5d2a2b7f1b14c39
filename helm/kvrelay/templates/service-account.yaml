{{- if and (include "kvrelay.enabled" .) (.Values.serviceAccount).create }}
{{- $metadata := include "kvrelay.metadata" (list . "service-account" "" .Values.serviceAccount) | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- set $metadata "name" (include "kvrelay.serviceAccount" .) | toYaml | nindent 2 }}
automountServiceAccountToken: {{ .Values.serviceAccount.automount | default false }}
{{- end }}
