{{- range $role, $metric := dict "router" "" "prefill" "kvrelay_pod_backlog_tokens" "decode" "kvrelay_pod_page_use" }}
{{- $own := index $.Values $role }}
{{- if and (include "kvrelay.enabled" $) ($own.autoscaling).enabled }}
{{- with merge dict $own.autoscaling (dict "minReplicas" 2 "maxReplicas" 8) }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is above its maxReplicas" $role) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "kvrelay.metadata" (list $ $role (print "-" $role)) | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "kvrelay.name" $ }}-{{ $role }} }
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- if .metrics }}
    {{- toYaml .metrics | nindent 4 }}
    {{- else if eq $role "router" }}
    {{- if not (or ($own.resources.requests).cpu ($own.resources.limits).cpu) }}
    {{- fail "router.autoscaling needs router.resources.requests.cpu, of which its target is a share" }}
    {{- end }}
    - type: ContainerResource
      containerResource:
        name: cpu
        container: router
        target: { type: Utilization, averageUtilization: {{ .targetCPUUtilizationPercentage | default 80 }} }
    {{- else if eq (.follow | default "load") "desiredPods" }}
    # The autoscaler adds up the series that match, so the adapter must serve their maximum over the routers.
    - type: External
      external:
        metric:
          name: kvrelay_router_desired_pods
          selector:
            matchLabels: { job: {{ include "kvrelay.job" $ | quote }}, role: {{ $role }} }
        target: { type: AverageValue, averageValue: "1" }
    {{- else }}
    - type: Pods
      pods:
        metric: { name: {{ $metric }} }
        target: { type: AverageValue, averageValue: {{ round (mulf .target 1000) 0 | int64 }}m }
    {{- end }}
  {{- /* A pod takes minutes to start, and leaves with its prefix cache. A router that leaves cuts off its longest streams. */}}
  {{- $behavior := dict "scaleDown" (fromYaml "{ stabilizationWindowSeconds: 600, policies: [{ type: Pods, value: 1, periodSeconds: 120 }] }") }}
  {{- if ne $role "router" }}
  {{- $_ := set $behavior "scaleUp" (dict "stabilizationWindowSeconds" 60) }}
  {{- end }}
  behavior: {{ include "kvrelay.overlay" (list $behavior .behavior) }}
{{- end }}
{{- end }}
{{- end }}
