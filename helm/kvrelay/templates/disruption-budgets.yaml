{{- if and (include "kvrelay.enabled" .) .Values.disruptionBudget.enabled }}
{{- range $role := prepend (include "kvrelay.podRoles" . | splitList " ") "router" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvrelay.metadata" (list $ $role (print "-" $role)) | nindent 2 }}
spec:
  # Not minAvailable, which at one replica would block a node's drain for ever.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvrelay.selector" (list $ $role) | nindent 6 }}
{{- end }}
{{- end }}
