{{- include "kvrelay.checks" . }}
{{- $name := include "kvrelay.name" . }}
{{- $podRoles := include "kvrelay.podRoles" . | splitList " " }}
{{- $podSecret := dict "secret" (.Values.podSecret.secret | default (printf "%s-pods" $name)) "key" .Values.podSecret.key }}
{{- range $role := prepend $podRoles "router" }}
{{- $own := index $.Values $role }}
{{- $isRouter := eq $role "router" }}
{{- $hasTls := and $isRouter $.Values.tls.secret }}
{{- $hasTemplate := and $isRouter $.Values.chatTemplate }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "kvrelay.labels" (list $ $role) | nindent 4 }}
spec:
  {{- if ($own.autoscaling).enabled }}
  {{- /* Left out, it would fall to 1 in the upgrade that turns autoscaling on. */}}
  {{- $installed := lookup "apps/v1" "Deployment" $.Release.Namespace (printf "%s-%s" $name $role) }}
  {{- with $installed }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- else }}
  replicas: {{ $own.replicas }}
  {{- end }}
  {{- /* A router is ready only once a decode pod is. */}}
  progressDeadlineSeconds: {{ add (max $own.startupSeconds $.Values.decode.startupSeconds) 600 }}
  {{- if not $isRouter }}
  # Cluster DNS may keep an answer for 30 s, and routers must know this pod before the one it replaces goes.
  minReadySeconds: 35
  {{- end }}
  strategy:
    rollingUpdate: { maxSurge: {{ $own.maxSurge | toJson }}, maxUnavailable: {{ $own.maxUnavailable | toJson }} }
  selector:
    matchLabels: {{- include "kvrelay.selector" (list $ $role) | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "kvrelay.labels" (list $ $role) | fromYaml) $own.podLabels | toYaml | nindent 8 }}
      {{- /* Routers read the template as they start, so another one must replace them. */}}
      {{- $checksum := empty $hasTemplate | ternary dict (dict "checksum/chat-template" (sha256sum (toString $hasTemplate))) }}
      {{- with merge $checksum $own.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "kvrelay.podBasics" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $own.preStopSeconds $own.drainSeconds 10 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kvrelay.selector" (list $ $role) | nindent 14 }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
      {{- with index $own $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- if and $.Values.copyToCache (not $isRouter) }}
      initContainers:
        - name: copy
          {{- include "kvrelay.containerBasics" $ | nindent 10 }}
          command: [cp, --recursive, --dereference, --no-preserve=mode]
          args:
            {{- range list $.Values.model $.Values.ngramTable }}
            {{- if hasPrefix "/models" . }}
            {{- include "kvrelay.parts" . | trim | nindent 12 }}
            {{- end }}
            {{- end }}
            - /cache
          resources: {{- toYaml $own.resources | nindent 12 }}
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: cache, mountPath: /cache }
      {{- end }}
      containers:
        - name: {{ $role }}
          {{- include "kvrelay.containerBasics" $ | nindent 10 }}
          command: [kvrelay, {{ $role }}]
          args:
            {{- if $isRouter }}
            - {{ quote $.Values.model }}
            {{- range $podRoles }}
            - --{{ . }}=dns:///{{ $name }}-{{ . }}.{{ $.Release.Namespace }}.svc:50051
            {{- end }}
            {{- with $.Values.ttftTargetMs }}
            - --ttft-target-ms={{ . }}
            {{- end }}
            {{- with $.Values.itlTargetMs }}
            - --itl-target-ms={{ . }}
            {{- end }}
            {{- range $.Values.servedModelNames }}
            - {{ printf "--served-model-name=%s" . | quote }}
            {{- end }}
            {{- range $.Values.corsOrigins }}
            - {{ printf "--cors-origin=%s" . | quote }}
            {{- end }}
            {{- if $hasTemplate }}
            - --chat-template=/template/chat_template.jinja
            {{- end }}
            {{- else }}
            - {{ include "kvrelay.localPath" (list $ $.Values.model) | quote }}
            {{- with $.Values.ngramTable }}
            - {{ printf "--ngram-table=%s" (include "kvrelay.localPath" (list $ .)) | quote }}
            {{- end }}
            - --tensor-parallel={{ $own.ranks }}
            - --transfer={{ $.Values.transfer }}
            {{- /* A default is left out, or it would win over a variable in `env`. */}}
            {{- with without (list $.Values.quantize) "none" | first }}
            - --quantize={{ . }}
            {{- end }}
            {{- with without (list $.Values.kvCacheDtype) "auto" | first }}
            - --kv-cache-dtype={{ . }}
            {{- end }}
            {{- if $own.gpus }}
            - --device=cuda
            {{- end }}
            {{- end }}
            {{- with $.Values.tokenizer }}
            - {{ printf "--tokenizer=%s" . | quote }}
            {{- end }}
            {{- with $.Values.revision }}
            - {{ printf "--revision=%s" . | quote }}
            {{- end }}
            {{- with $.Values.maxModelLen }}
            - --max-model-len={{ kindIs "string" . | ternary . (int64 .) }}
            {{- end }}
            {{- if $.Values.returnRoutedExperts }}
            - --return-routed-experts
            {{- end }}
            - --port=50051
            - --http-port=8000
            - --drain-seconds={{ $own.drainSeconds }}
            - --log-format={{ $.Values.logFormat }}
            {{- if $hasTls }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
            {{- range concat ($isRouter | ternary list $.Values.podArgs) $own.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: KVRELAY_HOST
              {{- if $isRouter }}
              # Every address, because `kubectl port-forward` comes in on loopback.
              value: "::"
              {{- else }}
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
              {{- end }}
            - { name: HOME, value: /cache }
            - { name: HF_HUB_DISABLE_PROGRESS_BARS, value: "1" }
            {{- include "kvrelay.fromSecret" (list "HF_TOKEN" $.Values.hubToken) | nindent 12 }}
            {{- if $.Values.podSecret.enabled }}
            {{- include "kvrelay.fromSecret" (list "KVRELAY_POD_SECRET" $podSecret) | nindent 12 }}
            {{- end }}
            {{- if $isRouter }}
            {{- include "kvrelay.fromSecret" (list "KVRELAY_API_KEY" $.Values.apiKey) | nindent 12 }}
            {{- end }}
            {{- with $own.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8000 }
          {{- $alive := dict "grpc" (dict "port" 50051 "service" "liveness") }}
          {{- $ready := dict "grpc" (dict "port" 50051) }}
          {{- if $isRouter }}
          {{- /* The kubelet's gRPC probes can't speak TLS. */}}
          {{- $scheme := empty $hasTls | ternary "HTTP" "HTTPS" }}
          {{- $alive = dict "httpGet" (dict "port" 8000 "path" "/healthz" "scheme" $scheme) }}
          {{- $ready = dict "httpGet" (dict "port" 8000 "path" "/readyz" "scheme" $scheme) }}
          {{- end }}
          startupProbe:
            {{- toYaml $alive | nindent 12 }}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: {{ div (add $own.startupSeconds 1) 2 }}
          livenessProbe:
            {{- toYaml $alive | nindent 12 }}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            {{- toYaml $ready | nindent 12 }}
            periodSeconds: 5
            timeoutSeconds: 5
            # A router holds requests for a minute while a decode pod restarts, so it stays in its Service.
            failureThreshold: {{ $isRouter | ternary 12 2 }}
          {{- with $own.preStopSeconds }}
          lifecycle:
            preStop:
              sleep: { seconds: {{ . }} }
          {{- end }}
          {{- $gpus := empty $own.gpus | ternary dict (dict "limits" (dict "nvidia.com/gpu" $own.gpus)) }}
          resources: {{- merge $gpus (deepCopy $own.resources) | toYaml | nindent 12 }}
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
            {{- if $.Values.modelVolume }}
            - { name: models, mountPath: /models, readOnly: true }
            {{- end }}
            {{- if $hasTls }}
            - { name: tls, mountPath: /tls, readOnly: true }
            {{- end }}
            {{- if $hasTemplate }}
            - { name: template, mountPath: /template, readOnly: true }
            {{- end }}
      volumes:
        - name: cache
          {{- $isRouter | ternary dict $.Values.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - { name: tmp, emptyDir: {} }
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: {{ $.Values.sharedMemory | quote }} }
        {{- with $.Values.modelVolume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- if $hasTls }}
        - name: tls
          secret: { secretName: {{ $.Values.tls.secret | quote }} }
        {{- end }}
        {{- if $hasTemplate }}
        - name: template
          configMap: { name: {{ $name }}-template }
        {{- end }}
{{- end }}
