{{- if include "kvrelay.enabled" . }}
{{- include "kvrelay.checks" . }}
{{- range $role := prepend (include "kvrelay.podRoles" . | splitList " ") "router" }}
{{- $own := index $.Values $role }}
{{- $isRouter := eq $role "router" }}
{{- $selector := dict "matchLabels" (include "kvrelay.selector" (list $ $role) | fromYaml) }}
{{- $volumes := include "kvrelay.volumes" (list $ $role) | fromYamlArray }}
{{- $copies := and $.Values.copyToCache (not $isRouter) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvrelay.metadata" (list $ $role (print "-" $role)) | nindent 2 }}
spec:
  {{- if ($own.autoscaling).enabled }}
  {{- /* Left out, it would fall to 1 in the upgrade that turns autoscaling on. */}}
  {{- with lookup "apps/v1" "Deployment" $.Release.Namespace (printf "%s-%s" (include "kvrelay.name" $) $role) }}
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
  selector: {{- toYaml $selector | nindent 4 }}
  template:
    metadata:
      {{- $labels := include "kvrelay.labels" (list $ $role) | fromYaml }}
      labels: {{- merge dict $selector.matchLabels $own.podLabels $labels | toYaml | nindent 8 }}
      {{- $annotations := merge dict $own.podAnnotations ($.Values.commonAnnotations | default dict) }}
      {{- /* Routers read the template as they start, so another one must replace them. */}}
      {{- if and $isRouter $.Values.chatTemplate }}
      {{- $_ := set $annotations "checksum/chat-template" (sha256sum $.Values.chatTemplate) }}
      {{- end }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "kvrelay.podBasics" (list $ $own) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $own.preStopSeconds $own.drainSeconds 10 }}
      {{- $overNodes := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
      topologySpreadConstraints:
        {{- range $own.topologySpreadConstraints | default (list $overNodes) }}
        - {{ include "kvrelay.overlay" (list (dict "labelSelector" $selector) .) }}
        {{- end }}
      {{- include "kvrelay.fields" (list 6 $own
        "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "schedulerName") }}
      {{- if or $own.initContainers $copies }}
      initContainers:
        {{- /* These come first, so that one can fetch what is then copied. */}}
        {{- range $own.initContainers }}
        - {{ toJson . }}
        {{- end }}
        {{- if $copies }}
        - name: copy
          {{- include "kvrelay.containerBasics" (list $ $own) | nindent 10 }}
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
      {{- end }}
      containers:
        - name: {{ $role }}
          {{- include "kvrelay.containerBasics" (list $ $own) | nindent 10 }}
          command: [kvrelay, {{ $role }}]
          args: {{- include "kvrelay.args" (list $ $role) | trim | nindent 12 }}
          {{- /* The role's variable replaces the chart's, because server-side apply refuses a name that comes twice. */}}
          {{- $replaced := list }}
          {{- range $own.env }}
          {{- $replaced = append $replaced .name }}
          {{- end }}
          env:
            {{- range include "kvrelay.env" (list $ $role) | fromYamlArray }}
            {{- if not (has .name $replaced) }}
            - {{ toJson . }}
            {{- end }}
            {{- end }}
            {{- range $own.env }}
            - {{ toJson . }}
            {{- end }}
          {{- include "kvrelay.fields" (list 10 $own "envFrom") }}
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8000 }
          {{- include "kvrelay.probes" (list $ $role) | trim | nindent 10 }}
          {{- with $own.preStopSeconds }}
          lifecycle:
            preStop:
              sleep: { seconds: {{ . }} }
          {{- end }}
          {{- $gpus := empty $own.gpus | ternary dict (dict "limits" (dict "nvidia.com/gpu" $own.gpus)) }}
          resources: {{- merge $gpus (deepCopy $own.resources) | toYaml | nindent 12 }}
          volumeMounts:
            {{- range concat $volumes ($own.extraVolumeMounts | default list) }}
            - {{ omit . "source" | toJson }}
            {{- end }}
      volumes:
        {{- range $volumes }}
        - {{ set .source "name" .name | toJson }}
        {{- end }}
        {{- range $own.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- end }}
