{{/* OpenTelemetry's standard variables. Only routers read them. */}}
{{- define "kvrelay.tracingEnv" -}}
{{- $tracing := .Values.tracing }}
- { name: NODE_IP, valueFrom: { fieldRef: { fieldPath: status.hostIP } } }
- { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
- { name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote $tracing.endpoint }} }
- name: OTEL_SERVICE_NAME
  value: {{ $tracing.serviceName | default (include "kvrelay.name" .) | quote }}
- name: OTEL_RESOURCE_ATTRIBUTES
  value: k8s.namespace.name={{ .Release.Namespace }},k8s.pod.name=$(POD_NAME)
{{- with $tracing.protocol }}
- { name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ . }} }
{{- end }}
{{- $ratio := dig "sampleRatio" 1 $tracing | toString }}
{{- if ne $ratio "1" }}
- { name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio }
- { name: OTEL_TRACES_SAMPLER_ARG, value: {{ quote $ratio }} }
{{- end }}
{{- $headers := merge dict ($tracing.headers | default dict) (dict "key" "headers") }}
{{ include "kvrelay.fromSecret" (list "OTEL_EXPORTER_OTLP_HEADERS" $headers) }}
{{- end -}}
