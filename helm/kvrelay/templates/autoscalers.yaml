{{- range $role, $metric := dict "prefill" "kvrelay_pod_backlog_tokens" "decode" "kvrelay_pod_page_use" }}
{{- with (index $.Values $role).autoscaling }}
{{- if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is above its maxReplicas" $role) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "kvrelay.name" $ }}-{{ $role }}
  labels: {{- include "kvrelay.labels" (list $ $role) | nindent 4 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "kvrelay.name" $ }}-{{ $role }} }
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- if eq (.follow | default "load") "desiredPods" }}
    # The autoscaler adds up the series that match, so the adapter must serve their maximum over the routers.
    - type: External
      external:
        metric:
          name: kvrelay_router_desired_pods
          selector:
            matchLabels: { job: {{ $.Release.Name | quote }}, role: {{ $role }} }
        target: { type: AverageValue, averageValue: "1" }
    {{- else }}
    - type: Pods
      pods:
        metric: { name: {{ $metric }} }
        target: { type: AverageValue, averageValue: {{ round (mulf .target 1000) 0 | int64 }}m }
    {{- end }}
  behavior:
    # A pod takes minutes to start, and leaves with its prefix cache.
    scaleUp:
      stabilizationWindowSeconds: 60
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{ type: Pods, value: 1, periodSeconds: 120 }]
{{- end }}
{{- end }}
{{- end }}
