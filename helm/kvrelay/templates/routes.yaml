{{- if include "kvrelay.enabled" . }}
{{- range $protocol, $route := .Values.routes }}
{{- if $route.parentRefs }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: {{ upper $protocol }}Route
metadata: {{- include "kvrelay.metadata" (list $ "router" "" $route) | nindent 2 }}
spec:
  {{- include "kvrelay.fields" (list 2 $route "parentRefs" "hostnames") }}
  {{- $rule := deepCopy $route }}
  {{- if eq $protocol "http" }}
  {{- /* Only the API, because /metrics needs no key. And a gateway's usual limit would cut long answers off. */}}
  {{- $rule = merge $rule (fromYaml "{ matches: [{ path: { type: PathPrefix, value: /v1 } }], timeouts: { request: 0s } }") }}
  {{- end }}
  rules:
    - backendRefs:
        - { name: {{ include "kvrelay.name" $ | quote }}, port: {{ index $.Values.service (printf "%sPort" $protocol) }} }
      {{- include "kvrelay.fields" (list 6 $rule "matches" "filters" "timeouts") }}
{{- else if $route.hostnames }}
{{- fail (printf "routes.%s has hostnames, but no parentRefs" $protocol) }}
{{- end }}
{{- end }}
{{- end }}
