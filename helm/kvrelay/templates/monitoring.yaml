{{- $name := include "kvrelay.name" . }}
{{- $labels := include "kvrelay.labels" (list . "monitoring") }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- merge (fromYaml $labels) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kvrelay
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  # So `job` is the release's name for the router and the pods alike.
  jobLabel: app.kubernetes.io/instance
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
metadata:
  name: {{ $name }}
  labels: {{- merge (fromYaml $labels) .Values.alerts.labels | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml"
    | replace "OURS" (printf "namespace=%q, job=%q" .Release.Namespace .Release.Name)
    | replace "WHOSE" (printf "namespace: %q, release: %q" .Release.Namespace .Release.Name)
    | replace "FIRST_TOKEN_SECONDS" (toString .Values.alerts.firstTokenSeconds)
    | replace "TOKEN_GAP_SECONDS" (toString .Values.alerts.tokenGapSeconds)
    | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
{{- $ours := printf "namespace=%q, job=%q" .Release.Namespace .Release.Name }}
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
{{- $title := printf "kvrelay: %s/%s" .Release.Namespace .Release.Name }}
{{- $source := dict "name" "source" "label" "Source" "type" "datasource" "query" "prometheus" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- merge (fromYaml $labels) .Values.dashboard.labels | toYaml | nindent 4 }}
data:
  {{ .Release.Namespace }}-{{ $name }}.json: {{ dict
    "title" $title "uid" (sha256sum $title | trunc 20) "schemaVersion" 39 "refresh" "30s" "panels" $panels
    "time" (dict "from" "now-1h" "to" "now") "templating" (dict "list" (list $source))
    | toJson | quote }}
{{- end }}
