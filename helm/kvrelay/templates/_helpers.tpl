{{/* Fit for a Service, also with "-prefill" after it. */}}
{{- define "kvrelay.name" -}}
{{- $name := contains "kvrelay" .Release.Name | ternary .Release.Name (printf "%s-kvrelay" .Release.Name) -}}
{{- $name = regexMatch "^[0-9]" $name | ternary (printf "kvrelay-%s" .Release.Name) $name -}}
{{- $name | replace "." "-" | trunc 55 | trimSuffix "-" -}}
{{- end -}}

{{/* The roles that have pods, with spaces between. */}}
{{- define "kvrelay.podRoles" -}}
{{- if or .Values.prefill.replicas .Values.prefill.autoscaling.enabled }}prefill {{ end }}decode
{{- end -}}

{{/* These two take a list of the root and a component. */}}
{{- define "kvrelay.selector" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "kvrelay.labels" -}}
{{ include "kvrelay.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* What every pod's spec has, for the `restricted` level. */}}
{{- define "kvrelay.podBasics" -}}
automountServiceAccountToken: false
# A Service named kvrelay would give every container KVRELAY_PORT=tcp://...
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end -}}

{{- define "kvrelay.containerBasics" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end -}}

{{/* Takes a list of a variable's name and a {secret, key}. */}}
{{- define "kvrelay.fromSecret" -}}
{{- if (last .).secret -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: { name: {{ (last .).secret | quote }}, key: {{ (last .).key | quote }} }
{{- end -}}
{{- end -}}

{{/* Takes a list of the root and a path under /models, and gives the path that a pod opens. */}}
{{- define "kvrelay.localPath" -}}
{{- if and (first .).Values.copyToCache (hasPrefix "/models" (last .)) -}}
/cache/{{ base (last .) }}
{{- else -}}
{{ last . }}
{{- end -}}
{{- end -}}

{{/* Takes a path, and lists it, or all parts of the split GGUF file that it is one of. */}}
{{- define "kvrelay.parts" -}}
{{- $ending := regexFind "-[0-9]{5}-of-[0-9]{5}[.]gguf$" . -}}
{{- if $ending -}}
{{- $count := substr 10 15 $ending | atoi -}}
{{- range $index := until $count }}
- {{ printf "%s-%05d-of-%05d.gguf" (trimSuffix $ending $) (add1 $index) $count | quote }}
{{- end -}}
{{- else }}
- {{ quote . }}
{{- end -}}
{{- end -}}

{{/* What values.schema.json can't say. */}}
{{- define "kvrelay.checks" -}}
{{- $fromVolume := or (hasPrefix "/models" .Values.model) .Values.ngramTable -}}
{{- $needsVolume := or $fromVolume (hasPrefix "/models" (.Values.tokenizer | default "")) -}}
{{- if not .Values.model -}}
{{- fail "model is required: a Hugging Face id, or a folder or GGUF file under /models" -}}
{{- else if and $needsVolume (not .Values.modelVolume) -}}
{{- fail "a path under /models needs modelVolume" -}}
{{- else if or (and .Values.modelVolume (not $needsVolume)) (and .Values.copyToCache (not $fromVolume)) -}}
{{- fail "modelVolume and copyToCache need model or ngramTable to be a path under /models" -}}
{{- else if and .Values.revision (hasPrefix "/models" .Values.model) -}}
{{- fail "revision needs model to be a Hugging Face id" -}}
{{- else if lt (int .Values.router.drainSeconds) (max .Values.prefill.drainSeconds .Values.decode.drainSeconds) -}}
{{- fail "router.drainSeconds must be at least that of the pods, whose streams pass through it" -}}
{{- else if and .Values.podSecret.secret (not .Values.podSecret.enabled) -}}
{{- fail "podSecret.secret is set, but podSecret.enabled is false" -}}
{{- else if eq (int .Values.service.grpcPort) (int .Values.service.httpPort) -}}
{{- fail "service.grpcPort and service.httpPort must differ" -}}
{{- end -}}
{{- range $role := list "router" "prefill" "decode" -}}
{{- $own := index $.Values $role -}}
{{- if regexMatch "^0%? 0%?$" (printf "%v %v" $own.maxSurge $own.maxUnavailable) -}}
{{- fail (printf "%s.maxSurge and %s.maxUnavailable can't both be 0" $role $role) -}}
{{- end -}}
{{- if and $own.gpus (ne (int $own.gpus) (int $own.ranks)) -}}
{{- fail (printf "%s.gpus must be 0, or equal %s.ranks: each rank takes one GPU" $role $role) -}}
{{- else if hasKey (merge dict ($own.resources.limits | default dict) ($own.resources.requests | default dict)) "nvidia.com/gpu" -}}
{{- fail (printf "%s.gpus sets the limit of nvidia.com/gpu" $role) -}}
{{- end -}}
{{- range concat $own.args $.Values.podArgs -}}
{{- if regexMatch "^--(host|port|http-port|drain-seconds|tensor-parallel(-size)?|transfer)(=|$)" (replace "_" "-" .) -}}
{{- fail (printf "%s is the chart's own to set" .) -}}
{{- else if and $own.gpus (regexMatch "^--device(=|$)" .) -}}
{{- fail (printf "%s.gpus sets --device" $role) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
