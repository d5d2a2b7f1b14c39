{{- if include "kvrelay.enabled" . }}
{{- $service := .Values.service }}
{{- $plain := empty .Values.tls.secret }}
{{- /* The ServiceMonitor makes `job` of this label. */}}
{{- $job := dict "labels" (dict "kvrelay-job" (include "kvrelay.job" .)) }}
apiVersion: v1
kind: Service
metadata: {{- include "kvrelay.metadata" (list . "router" "" $job $service) | nindent 2 }}
spec:
  {{- include "kvrelay.fields" (list 2 $service
    "type" "clusterIP" "externalIPs" "ipFamilies" "ipFamilyPolicy" "sessionAffinity" "sessionAffinityConfig"
    "externalTrafficPolicy" "internalTrafficPolicy" "trafficDistribution"
    "loadBalancerClass" "loadBalancerIP" "loadBalancerSourceRanges") }}
  selector: {{- include "kvrelay.selector" (list . "router") | nindent 4 }}
  ports:
    {{- range $port, $protocol := dict "grpc" "kubernetes.io/h2c" "http" "http" }}
    - name: {{ $port }}
      port: {{ get $service (print $port "Port") }}
      targetPort: {{ $port }}
      appProtocol: {{ $plain | ternary $protocol "https" }}
      {{- with get $service (print $port "NodePort") }}
      nodePort: {{ . }}
      {{- end }}
    {{- end }}
{{- range $role := include "kvrelay.podRoles" . | splitList " " }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvrelay.metadata" (list $ $role (print "-" $role) $job) | nindent 2 }}
spec:
  clusterIP: None
  # Routers ask each pod whether it is ready. Listed early, it is known to them by the time that it is.
  publishNotReadyAddresses: true
  selector: {{- include "kvrelay.selector" (list $ $role) | nindent 4 }}
  ports:
    {{- $protocol := include "kvrelay.podTlsSecret" $ | empty | ternary "kubernetes.io/h2c" "https" }}
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: {{ $protocol }} }
    - { name: metrics, port: 8000, targetPort: http, appProtocol: http }
{{- end }}
{{- end }}
