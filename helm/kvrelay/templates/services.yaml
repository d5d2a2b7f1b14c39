{{- $name := include "kvrelay.name" . }}
{{- $plain := empty .Values.tls.secret }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "kvrelay.labels" (list . "router") | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "kvrelay.selector" (list . "router") | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ $plain | ternary "kubernetes.io/h2c" "https" }}
    - name: http
      port: {{ .Values.service.httpPort }}
      targetPort: http
      appProtocol: {{ $plain | ternary "http" "https" }}
{{- range $role := include "kvrelay.podRoles" . | splitList " " }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "kvrelay.labels" (list $ $role) | nindent 4 }}
spec:
  clusterIP: None
  # Routers ask each pod whether it is ready. Listed early, it is known to them by the time that it is.
  publishNotReadyAddresses: true
  selector: {{- include "kvrelay.selector" (list $ $role) | nindent 4 }}
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c }
    - { name: metrics, port: 8000, targetPort: http, appProtocol: http }
{{- end }}
