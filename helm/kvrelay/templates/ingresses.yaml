{{- range $port, $ingress := dict "http" .Values.ingress "grpc" .Values.grpcIngress }}
{{- if and (include "kvrelay.enabled" $) ($ingress).enabled }}
{{- $isHttp := eq $port "http" }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "kvrelay.metadata" (list $ "router" ($isHttp | ternary "" "-grpc") $ingress) | nindent 2 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- include "kvrelay.fields" (list 2 $ingress "tls") }}
  rules:
    {{- range $ingress.hosts | default (list dict) }}
    - http:
        paths:
          {{- /* Of HTTP, only the API: /metrics needs no key. */}}
          {{- range .paths | default (list (dict "path" ($isHttp | ternary "/v1" "/"))) }}
          - path: {{ quote .path }}
            pathType: {{ .pathType | default "Prefix" }}
            backend:
              service: { name: {{ include "kvrelay.name" $ | quote }}, port: { name: {{ $port }} } }
          {{- end }}
      {{- include "kvrelay.fields" (list 6 . "host") }}
    {{- end }}
{{- end }}
{{- end }}
