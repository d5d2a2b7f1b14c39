{{- if include "kvrelay.enabled" . }}
{{- $name := include "kvrelay.name" . }}
{{- $job := include "kvrelay.job" . }}
{{- $ours := printf "namespace=%q, job=%q" .Release.Namespace $job }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "kvrelay.metadata" (list . "monitoring" "" .Values.serviceMonitor) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ include "kvrelay.app" . | quote }}
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  # So `job` is the same for the router and the pods.
  jobLabel: kvrelay-job
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      {{- with .Values.tls.secret }}
      scheme: https
      tlsConfig:
        serverName: {{ $name }}.{{ $.Release.Namespace }}.svc
        {{- if $.Values.tls.caKey }}
        ca:
          secret: { name: {{ quote . }}, key: {{ quote $.Values.tls.caKey }} }
        {{- end }}
      {{- end }}
      # A router repeats its pods' metrics, which are scraped from the pods themselves.
      metricRelabelings:
        - { sourceLabels: [__name__], regex: "kvrelay_pod_.*|vllm:.*", action: drop }
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "kvrelay.metadata" (list . "monitoring" "" .Values.alerts) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml"
    | replace "OURS" $ours
    | replace "WHOSE" (printf "namespace: %q, release: %q, job: %q" .Release.Namespace .Release.Name $job)
    | replace "FIRST_TOKEN_SECONDS" (toString .Values.alerts.firstTokenSeconds)
    | replace "TOKEN_GAP_SECONDS" (toString .Values.alerts.tokenGapSeconds)
    | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
{{- $panels := list }}
{{- range $index, $panel := (.Files.Get "files/panels.yaml" | replace "OURS" $ours | fromYaml).panels }}
{{- $targets := list }}
{{- range $legend, $query := $panel.queries }}
{{- $targets = append $targets (dict "expr" $query "legendFormat" $legend "refId" (printf "Q%d" (len $targets))) }}
{{- end }}
{{- $panels = append $panels (dict
  "id" (add1 $index) "type" "timeseries" "title" $panel.title "targets" $targets
  "datasource" (dict "type" "prometheus" "uid" "${source}")
  "fieldConfig" (dict "defaults" (dict "unit" $panel.unit "min" 0) "overrides" list)
  "gridPos" (dict "w" 8 "h" 8 "x" (mul 8 (mod $index 3)) "y" (mul 8 (div $index 3)))) }}
{{- end }}
{{- $title := printf "kvrelay: %s/%s" .Release.Namespace $job }}
{{- $source := dict "name" "source" "label" "Source" "type" "datasource" "query" "prometheus" }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "kvrelay.metadata" (list . "monitoring" "-dashboard" .Values.dashboard) | nindent 2 }}
data:
  {{ .Release.Namespace }}-{{ $name }}.json: {{ dict
    "title" $title "uid" (sha256sum $title | trunc 20) "schemaVersion" 39 "refresh" "30s" "panels" $panels
    "time" (dict "from" "now-1h" "to" "now") "templating" (dict "list" (list $source))
    | toJson | quote }}
{{- end }}
{{- end }}
