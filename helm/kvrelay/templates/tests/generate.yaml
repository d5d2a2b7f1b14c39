{{- if include "kvrelay.enabled" . }}
{{- $name := include "kvrelay.name" . }}
{{- $hasCa := and .Values.tls.secret .Values.tls.caKey }}
apiVersion: v1
kind: Pod
{{- $hook := dict "annotations" (dict "helm.sh/hook" "test") }}
metadata: {{- include "kvrelay.metadata" (list . "test" "-test" $hook) | nindent 2 }}
spec:
  {{- include "kvrelay.podBasics" (list . .Values.router) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: generate
      {{- include "kvrelay.containerBasics" (list . .Values.router) | nindent 6 }}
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
{{- end }}
