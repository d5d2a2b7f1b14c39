{{/* Names and labels, which keep apart the copies of this chart in one release. */}}

{{/* Not empty unless `enabled` is false. */}}
{{- define "kvrelay.enabled" -}}
{{- if ne (toString .Values.enabled) "false" }}true{{ end -}}
{{- end -}}

{{/* The label app.kubernetes.io/name. Helm puts an alias in .Chart.Name. The answer is kept, as it may take a lookup. */}}
{{- define "kvrelay.app" -}}
{{- if not .Values.resolvedApp -}}
{{- $app := .Values.nameOverride | default (.Chart.Name | lower | replace "_" "-" | trunc 63 | trimAll "-") -}}
{{- if and (ne $app "kvrelay") (not .Values.nameOverride) (include "kvrelay.installedAsKvrelay" .) -}}
{{- $app = "kvrelay" -}}
{{- end -}}
{{- $_ := set .Values "resolvedApp" $app -}}
{{- end -}}
{{- .Values.resolvedApp -}}
{{- end -}}

{{/*
Not empty if this alias was installed by the first release of the chart, which called every copy kvrelay. It keeps that
name, because a selector can't change. That release set no helm.sh/chart, and later ones put the alias there.
*/}}
{{- define "kvrelay.installedAsKvrelay" -}}
{{- $name := printf "%s-router" (include "kvrelay.nameFor" (list . "kvrelay")) -}}
{{- $labels := dig "metadata" "labels" dict (lookup "apps/v1" "Deployment" .Release.Namespace $name) -}}
{{- $alias := regexReplaceAll "-[0-9]+[.].*" (get $labels "helm.sh/chart") "" | default .Chart.Name -}}
{{- $found := list (get $labels "app.kubernetes.io/name") (get $labels "app.kubernetes.io/instance") $alias -}}
{{- if deepEqual $found (list "kvrelay" .Release.Name .Chart.Name) }}true{{ end -}}
{{- end -}}

{{/* The router's Service, and the start of every other name. Fit for a Service, also with "-prefill" after it. */}}
{{- define "kvrelay.name" -}}
{{- include "kvrelay.nameFor" (list . (include "kvrelay.app" .)) -}}
{{- end -}}

{{/* Takes a list of the root and an app's name. */}}
{{- define "kvrelay.nameFor" -}}
{{- $root := first . -}}
{{- $app := last . -}}
{{- $release := $root.Release.Name | replace "." "-" -}}
{{- $name := printf "%s-%s" $release $app -}}
{{- /* An alias is always spelled out, because a release's name may contain two of them. */ -}}
{{- if and (contains $app $release) (or (eq $app "kvrelay") $root.Values.nameOverride) -}}
{{- $name = $release -}}
{{- end -}}
{{- if regexMatch "^[0-9]" $name -}}
{{- $name = printf "kvrelay-%s" (eq $app "kvrelay" | ternary $release $name) -}}
{{- end -}}
{{- if and (ne $app "kvrelay") (gt (len $name) 55) -}}
{{- $name = printf "%s-%s" (trunc 46 $name) (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- $root.Values.fullnameOverride | default ($name | trunc 55 | trimSuffix "-") -}}
{{- end -}}

{{/* Prometheus's `job` for this copy's routers and pods. */}}
{{- define "kvrelay.job" -}}
{{- eq (include "kvrelay.app" .) "kvrelay" | ternary .Release.Name (include "kvrelay.name" .) -}}
{{- end -}}

{{/* These two take a list of the root and a component. */}}
{{- define "kvrelay.selector" -}}
app.kubernetes.io/name: {{ include "kvrelay.app" (first .) | quote }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "kvrelay.labels" -}}
{{- $root := first . -}}
{{- $ours := dict "app.kubernetes.io/version" $root.Chart.AppVersion "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- merge (include "kvrelay.selector" . | fromYaml) ($root.Values.commonLabels | default dict) $ours | toYaml -}}
{{- end -}}

{{/*
An object's metadata. Takes a list of the root, a component, what follows the name, and any number of maps
that may have `labels` and `annotations`.
*/}}
{{- define "kvrelay.metadata" -}}
{{- $root := first . -}}
{{- $chart := printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" | trunc 63 | trimAll "-._" -}}
{{- $labels := dict "helm.sh/chart" $chart -}}
{{- $annotations := dict -}}
{{- range slice . 3 -}}
{{- $labels = merge $labels (.labels | default dict) -}}
{{- $annotations = merge $annotations (.annotations | default dict) -}}
{{- end -}}
{{- $component := list $root (index . 1) -}}
{{- $labels = merge (include "kvrelay.selector" $component | fromYaml) $labels (include "kvrelay.labels" $component | fromYaml) -}}
name: {{ printf "%s%s" (include "kvrelay.name" $root) (index . 2) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{- toYaml $labels | nindent 2 }}
{{- with merge $annotations ($root.Values.commonAnnotations | default dict) }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* Refuses a copy whose Services or selectors are another's. All charts of a release share the map .Release. */}}
{{- define "kvrelay.claimNames" -}}
{{- $owners := .Release.kvrelayOwners | default dict -}}
{{- $_ := set .Release "kvrelayOwners" $owners -}}
{{- $me := dir .Template.BasePath -}}
{{- $name := printf "the name %s" (include "kvrelay.name" .) -}}
{{- $label := printf "the label app.kubernetes.io/name=%s" (include "kvrelay.app" .) -}}
{{- range list $name (print $name "-prefill") (print $name "-decode") $label -}}
{{- $owner := get $owners . | default $me -}}
{{- if ne $owner $me -}}
{{- fail (printf "%s and %s both take %s: give each a nameOverride, and any fullnameOverride, of its own" $me $owner .) -}}
{{- end -}}
{{- $_ := set $owners . $me -}}
{{- end -}}
{{- end -}}
