{{- $name := include "kvrelay.name" . }}
{{- $hasCa := and .Values.tls.secret .Values.tls.caKey }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  labels: {{- include "kvrelay.labels" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "kvrelay.podBasics" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: generate
      {{- include "kvrelay.containerBasics" . | nindent 6 }}
      command: [kvrelay, generate]
      args:
        - Once upon a time
        - --raw
        - --json
        - --max-tokens=8
        - --address={{ $name }}.{{ .Release.Namespace }}.svc:{{ .Values.service.grpcPort }}
        {{- if .Values.tls.secret }}
        - {{ empty $hasCa | ternary "--tls" "--tls-ca=/tls/ca.crt" }}
        {{- end }}
      {{- with include "kvrelay.fromSecret" (list "KVRELAY_API_KEY" .Values.apiKey) }}
      env: {{- nindent 8 . }}
      {{- end }}
      resources:
        limits: { cpu: 500m, memory: 256Mi }
      {{- if $hasCa }}
      volumeMounts:
        - { name: tls, mountPath: /tls, readOnly: true }
  volumes:
    - name: tls
      secret:
        secretName: {{ .Values.tls.secret | quote }}
        items: [{ key: {{ .Values.tls.caKey | quote }}, path: ca.crt }]
      {{- end }}
