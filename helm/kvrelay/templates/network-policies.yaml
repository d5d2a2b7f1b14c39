{{- if and (include "kvrelay.enabled" .) .Values.networkPolicy.enabled }}
{{- range $role := include "kvrelay.podRoles" . | splitList " " }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvrelay.metadata" (list $ $role (print "-" $role)) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvrelay.selector" (list $ $role) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 50051 }]
      from:
        {{- $callers := eq $role "prefill" | ternary (list "router" "decode") (list "router") }}
        {{- if or $.Values.prefill.peerCache $.Values.decode.peerCache }}
        {{- $callers = list "router" "prefill" "decode" }}
        {{- end }}
        {{- range $callers }}
        - podSelector:
            matchLabels: {{- include "kvrelay.selector" (list $ .) | nindent 14 }}
        {{- end }}
    {{- if eq $.Values.transfer "nixl" }}
    {{- /* Each of NIXL's connections listens on a port of its own, at both ends. */}}
    - from:
        - podSelector:
            matchLabels: {{- include "kvrelay.selector" (list $ (eq $role "prefill" | ternary "decode" "prefill")) | nindent 14 }}
    {{- end }}
    {{- /* A rule with no peers would let everyone in. */}}
    {{- if and $.Values.serviceMonitor.enabled $.Values.networkPolicy.metricsFrom }}
    - ports: [{ port: 8000 }]
      from: {{- toYaml $.Values.networkPolicy.metricsFrom | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}
