{{/* The parts of a role's container. Each takes a list of the root and the role. */}}

{{- define "kvrelay.args" -}}
{{- $root := first . }}
{{- $values := $root.Values }}
{{- $own := index $values (last .) }}
{{- $isRouter := eq (last .) "router" }}
{{- include ($isRouter | ternary "kvrelay.routerArgs" "kvrelay.podArgs") . }}
{{- with $values.tokenizer }}
- {{ printf "--tokenizer=%s" . | quote }}
{{- end }}
{{- with $values.revision }}
- {{ printf "--revision=%s" . | quote }}
{{- end }}
{{- with $values.maxModelLen }}
- --max-model-len={{ kindIs "string" . | ternary . (int64 .) }}
{{- end }}
{{- if $values.returnRoutedExperts }}
- --return-routed-experts
{{- end }}
- --port=50051
- --http-port=8000
- --drain-seconds={{ $own.drainSeconds }}
- --log-format={{ $values.logFormat }}
{{- with without (list $values.logLevel) "info" | first }}
- --log-level={{ . }}
{{- end }}
{{- if and $isRouter $values.tls.secret }}
- --tls-cert=/tls/tls.crt
- --tls-key=/tls/tls.key
{{- end }}
{{- if include "kvrelay.podTlsSecret" $root }}
- --pod-tls-cert=/podtls/tls.crt
- --pod-tls-key=/podtls/tls.key
- --pod-tls-ca=/podtls/ca.crt
{{- end }}
{{- range concat ($isRouter | ternary list $values.podArgs) $own.args }}
- {{ quote . }}
{{- end }}
{{- end -}}

{{- define "kvrelay.routerArgs" -}}
{{- $root := first . }}
{{- $values := $root.Values }}
- {{ quote $values.model }}
{{- range include "kvrelay.podRoles" $root | splitList " " }}
- --{{ . }}=dns:///{{ include "kvrelay.name" $root }}-{{ . }}.{{ $root.Release.Namespace }}.svc:50051
{{- end }}
{{- with $values.ttftTargetMs }}
- --ttft-target-ms={{ . }}
{{- end }}
{{- with $values.itlTargetMs }}
- --itl-target-ms={{ . }}
{{- end }}
{{- range $values.servedModelNames }}
- {{ printf "--served-model-name=%s" . | quote }}
{{- end }}
{{- range $values.corsOrigins }}
- {{ printf "--cors-origin=%s" . | quote }}
{{- end }}
{{- if $values.chatTemplate }}
- --chat-template=/template/chat_template.jinja
{{- end }}
{{- end -}}

{{- define "kvrelay.podArgs" -}}
{{- $root := first . }}
{{- $values := $root.Values }}
{{- $own := index $values (last .) }}
- {{ include "kvrelay.localPath" (list $root $values.model) | quote }}
{{- with $values.ngramTable }}
- {{ printf "--ngram-table=%s" (include "kvrelay.localPath" (list $root .)) | quote }}
{{- end }}
{{- if $values.mtp }}
- --mtp
{{- end }}
{{- with $values.draftModel }}
- {{ printf "--draft-model=%s" . | quote }}
{{- end }}
{{- with $values.draftQuantize }}
- --draft-quantize={{ . }}
{{- end }}
- --tensor-parallel={{ $own.ranks }}
- --transfer={{ $values.transfer }}
{{- /* A default is left out, or it would win over a variable in `env`. */}}
{{- with without (list $values.quantize) "none" | first }}
- --quantize={{ . }}
{{- end }}
{{- with without (list $values.kvCacheDtype) "auto" | first }}
- --kv-cache-dtype={{ . }}
{{- end }}
{{- with $own.hostCacheMib }}
- --host-cache-mib={{ int64 . }}
{{- end }}
{{- if ($own.diskCache).enabled }}
- --disk-cache=/prefixes
{{- with $own.diskCache.sizeMib }}
- --disk-cache-mib={{ int64 . }}
{{- end }}
{{- end }}
{{- if $own.peerCache }}
- --peer-cache=on
{{- end }}
{{- if $own.gpus }}
- --device=cuda
{{- end }}
{{- end -}}

{{/* The chart's own variables. */}}
{{- define "kvrelay.env" -}}
{{- $root := first . }}
{{- $values := $root.Values }}
{{- if eq (last .) "router" }}
{{- /* Every address, because `kubectl port-forward` comes in on loopback. */}}
- { name: KVRELAY_HOST, value: "::" }
{{- else }}
- { name: KVRELAY_HOST, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
{{- end }}
- { name: HOME, value: /cache }
- { name: HF_HUB_DISABLE_PROGRESS_BARS, value: "1" }
{{ include "kvrelay.fromSecret" (list "HF_TOKEN" $values.hubToken) }}
{{- if $values.podSecret.enabled }}
{{- $secret := $values.podSecret.secret | default (printf "%s-pods" (include "kvrelay.name" $root)) }}
{{ include "kvrelay.fromSecret" (list "KVRELAY_POD_SECRET" (dict "secret" $secret "key" $values.podSecret.key)) }}
{{- end }}
{{- if eq (last .) "router" }}
{{ include "kvrelay.fromSecret" (list "KVRELAY_API_KEY" $values.apiKey) }}
{{- if ($values.tracing).endpoint }}
{{- include "kvrelay.tracingEnv" $root }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "kvrelay.probes" -}}
{{- $values := (first .).Values }}
{{- $isRouter := eq (last .) "router" }}
{{- $alive := dict "grpc" (dict "port" 50051 "service" "liveness") }}
{{- $ready := dict "grpc" (dict "port" 50051) }}
{{- /* The kubelet's gRPC probes can't speak TLS. */}}
{{- if $isRouter }}
{{- $scheme := empty $values.tls.secret | ternary "HTTP" "HTTPS" }}
{{- $alive = dict "httpGet" (dict "port" 8000 "path" "/healthz" "scheme" $scheme) }}
{{- $ready = dict "httpGet" (dict "port" 8000 "path" "/readyz" "scheme" $scheme) }}
{{- else if include "kvrelay.podTlsSecret" (first .) }}
{{- $alive = dict "httpGet" (dict "port" 8000 "path" "/health" "scheme" "HTTP") }}
{{- $ready = dict "httpGet" (dict "port" 8000 "path" "/ready" "scheme" "HTTP") }}
{{- end }}
startupProbe:
  {{- toYaml $alive | nindent 2 }}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ div (add (index $values (last .)).startupSeconds 1) 2 }}
livenessProbe:
  {{- toYaml $alive | nindent 2 }}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3
readinessProbe:
  {{- toYaml $ready | nindent 2 }}
  periodSeconds: 5
  timeoutSeconds: 5
  # A router holds requests for a minute while a decode pod restarts, so it stays in its Service.
  failureThreshold: {{ $isRouter | ternary 12 2 }}
{{- end -}}

{{/*
The chart's own volumes, each as its mount with a `source`. A Secret is mounted as a whole folder, because the kubelet
never refreshes a subPath.
*/}}
{{- define "kvrelay.volumes" -}}
{{- $root := first . }}
{{- $values := $root.Values }}
{{- $isRouter := eq (last .) "router" }}
{{- $emptyDir := dict "emptyDir" dict }}
- { name: cache, mountPath: /cache, source: {{ $isRouter | ternary dict $values.cacheVolume | default $emptyDir | toJson }} }
- { name: tmp, mountPath: /tmp, source: { emptyDir: {} } }
- { name: shm, mountPath: /dev/shm, source: { emptyDir: { medium: Memory, sizeLimit: {{ quote $values.sharedMemory }} } } }
{{- $diskCache := (index $values (last .)).diskCache }}
{{- if ($diskCache).enabled }}
- { name: disk-cache, mountPath: /prefixes, source: {{ $diskCache.volume | default $emptyDir | toJson }} }
{{- end }}
{{- with $values.modelVolume }}
- { name: models, mountPath: /models, readOnly: true, source: {{ toJson . }} }
{{- end }}
{{- if and $isRouter $values.tls.secret }}
- { name: tls, mountPath: /tls, readOnly: true, source: { secret: { secretName: {{ quote $values.tls.secret }} } } }
{{- end }}
{{- with include "kvrelay.podTlsSecret" $root }}
- name: pod-tls
  mountPath: /podtls
  readOnly: true
  source:
    secret:
      secretName: {{ quote . }}
      items: [{ key: tls.crt, path: tls.crt }, { key: tls.key, path: tls.key }, { key: ca.crt, path: ca.crt }]
{{- end }}
{{- if and $isRouter $values.chatTemplate }}
- { name: template, mountPath: /template, readOnly: true, source: { configMap: { name: {{ include "kvrelay.name" $root }}-template } } }
{{- end }}
{{- end -}}
