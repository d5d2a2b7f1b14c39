{{/*
`helm upgrade --reuse-values` gives these templates the values of the installed chart, without any newer default. So
every value that the first release lacked may be missing, and its default is here as well as in values.yaml.
*/}}

{{/* The roles that have pods, with spaces between. */}}
{{- define "kvrelay.podRoles" -}}
{{- if or .Values.prefill.replicas .Values.prefill.autoscaling.enabled }}prefill {{ end }}decode
{{- end -}}

{{/* Takes a list of an indent, a map and keys, and writes those of its fields that aren't empty. */}}
{{- define "kvrelay.fields" -}}
{{- range $key := slice . 2 -}}
{{- with get (index $ 1) $key -}}
{{- dict $key . | toYaml | nindent (first $) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes a list of two maps. Each field of the second replaces that of the first, even with false or 0. Null removes it. */}}
{{- define "kvrelay.overlay" -}}
{{- $fields := first . -}}
{{- range $key, $value := last . -}}
{{- $_ := set $fields $key $value -}}
{{- if kindIs "invalid" $value }}{{ $_ = unset $fields $key }}{{ end -}}
{{- end -}}
{{- toJson $fields -}}
{{- end -}}

{{/* The Secret for mutual TLS, if that is on. */}}
{{- define "kvrelay.podTlsSecret" -}}
{{- with .Values.podTls -}}
{{- .secret | default (empty .issuerRef | ternary "" (printf "%s-pod-tls" (include "kvrelay.name" $))) -}}
{{- end -}}
{{- end -}}

{{/* The account that the chart's pods share, if any. */}}
{{- define "kvrelay.serviceAccount" -}}
{{- with .Values.serviceAccount -}}
{{- .name | default (empty .create | ternary "" (include "kvrelay.name" $)) -}}
{{- end -}}
{{- end -}}

{{/* What every pod's spec has, for the `restricted` level. This and the next two take a list of the root and a role's values. */}}
{{- define "kvrelay.podBasics" -}}
{{- $values := (first .).Values -}}
{{- $own := last . -}}
{{- $context := fromYaml "{ runAsNonRoot: true, fsGroupChangePolicy: OnRootMismatch, seccompProfile: { type: RuntimeDefault } }" -}}
{{- if ne (toString $values.fixedUser) "false" -}}
{{- $context = merge $context (fromYaml "{ runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001 }") -}}
{{- end -}}
{{- $secrets := list -}}
{{- range $list := list ($values.global).imagePullSecrets $values.image.pullSecrets ($own.image).pullSecrets -}}
{{- range $list -}}
{{- $secrets = append $secrets (kindIs "string" . | ternary (dict "name" .) .) -}}
{{- end -}}
{{- end -}}
automountServiceAccountToken: {{ ($values.serviceAccount).automount | default false }}
# A Service named kvrelay would give every container KVRELAY_PORT=tcp://...
enableServiceLinks: false
securityContext: {{ include "kvrelay.overlay" (list $context $own.podSecurityContext) }}
{{- with $own.serviceAccountName | default (include "kvrelay.serviceAccount" (first .)) }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with uniq $secrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end -}}

{{- define "kvrelay.containerBasics" -}}
{{- $context := fromYaml "{ allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }" -}}
image: {{ include "kvrelay.image" . | quote }}
imagePullPolicy: {{ ((last .).image).pullPolicy | default (first .).Values.image.pullPolicy }}
securityContext: {{ include "kvrelay.overlay" (list $context (last .).securityContext) }}
{{- end -}}

{{- define "kvrelay.image" -}}
{{- $root := first . -}}
{{- $image := merge dict ((last .).image | default dict) $root.Values.image -}}
{{- $repository := $image.repository -}}
{{- with ($root.Values.global).imageRegistry -}}
{{- $registry := printf "%s/" (trimSuffix "/" .) -}}
{{- if not (hasPrefix $registry $repository) -}}
{{- /* As for Docker, the first part is a registry if it has a dot or a port, or is localhost. */ -}}
{{- $repository = print $registry (regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $repository "") -}}
{{- end -}}
{{- end -}}
{{- printf "%s:%s" $repository ($image.tag | default $root.Chart.AppVersion) -}}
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
