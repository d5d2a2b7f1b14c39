{{- if and (include "kvrelay.enabled" .) (.Values.podTls).issuerRef }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "kvrelay.metadata" (list . "pod-tls" "-pod-tls") | nindent 2 }}
spec:
  secretName: {{ include "kvrelay.podTlsSecret" . | quote }}
  {{- with .Values.commonLabels }}
  secretTemplate:
    labels: {{- toYaml . | nindent 6 }}
  {{- end }}
  # Pods are dialled by address, so all go by this name. Each of them both calls and is called.
  commonName: kvrelay-pod
  dnsNames: [kvrelay-pod]
  usages: [digital signature, key encipherment, server auth, client auth]
  privateKey: { rotationPolicy: Always }
  {{- include "kvrelay.fields" (list 2 .Values.podTls "issuerRef" "duration" "renewBefore") }}
{{- end }}
