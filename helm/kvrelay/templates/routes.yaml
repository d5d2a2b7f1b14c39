{{- range $protocol, $route := .Values.routes }}
{{- if $route.parentRefs }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: {{ upper $protocol }}Route
metadata:
  name: {{ include "kvrelay.name" $ }}
  labels: {{- include "kvrelay.labels" (list $ "router") | nindent 4 }}
spec:
  parentRefs: {{- toYaml $route.parentRefs | nindent 4 }}
  {{- with $route.hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - backendRefs:
        - { name: {{ include "kvrelay.name" $ }}, port: {{ index $.Values.service (printf "%sPort" $protocol) }} }
      {{- if eq $protocol "http" }}
      # Only the API: /metrics needs no key.
      matches:
        - path: { type: PathPrefix, value: /v1 }
      # A gateway's usual limit would cut long answers off.
      timeouts: { request: 0s }
      {{- end }}
{{- else if $route.hostnames }}
{{- fail (printf "routes.%s has hostnames, but no parentRefs" $protocol) }}
{{- end }}
{{- end }}
