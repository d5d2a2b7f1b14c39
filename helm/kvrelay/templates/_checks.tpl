{{/* What values.schema.json can't say, or not in clear words. */}}
{{- define "kvrelay.checks" -}}
{{- $fromVolume := or (hasPrefix "/models" .Values.model) .Values.ngramTable -}}
{{- $needsVolume := or $fromVolume (hasPrefix "/models" (.Values.tokenizer | default "")) -}}
{{- $needsVolume = or $needsVolume (hasPrefix "/models" (.Values.draftModel | default "")) -}}
{{- if not .Values.model -}}
{{- fail "model is required: a Hugging Face id, or a folder or GGUF file under /models" -}}
{{- else if and $needsVolume (not .Values.modelVolume) -}}
{{- fail "a path under /models needs modelVolume" -}}
{{- else if or (and .Values.modelVolume (not $needsVolume)) (and .Values.copyToCache (not $fromVolume)) -}}
{{- fail "modelVolume and copyToCache need model or ngramTable to be a path under /models" -}}
{{- else if and .Values.revision (hasPrefix "/models" .Values.model) -}}
{{- fail "revision needs model to be a Hugging Face id" -}}
{{- else if and .Values.mtp .Values.draftModel -}}
{{- fail "set mtp or draftModel, not both" -}}
{{- else if and .Values.draftQuantize (not .Values.draftModel) -}}
{{- fail "draftQuantize needs draftModel" -}}
{{- else if lt (int .Values.router.drainSeconds) (max .Values.prefill.drainSeconds .Values.decode.drainSeconds) -}}
{{- fail "router.drainSeconds must be at least that of the pods, whose streams pass through it" -}}
{{- else if and .Values.podSecret.secret (not .Values.podSecret.enabled) -}}
{{- fail "podSecret.secret is set, but podSecret.enabled is false" -}}
{{- else if and (.Values.podTls).secret (.Values.podTls).issuerRef -}}
{{- fail "podTls takes a secret or an issuerRef, not both" -}}
{{- else if and (or (.Values.podTls).duration (.Values.podTls).renewBefore) (not .Values.podTls.issuerRef) -}}
{{- fail "podTls.duration and podTls.renewBefore need podTls.issuerRef" -}}
{{- else if eq (int .Values.service.grpcPort) (int .Values.service.httpPort) -}}
{{- fail "service.grpcPort and service.httpPort must differ" -}}
{{- end -}}
{{- range $key := list "name" "instance" "component" "managed-by" -}}
{{- if hasKey ($.Values.commonLabels | default dict) (print "app.kubernetes.io/" $key) -}}
{{- fail (printf "commonLabels: app.kubernetes.io/%s is the chart's own to set" $key) -}}
{{- end -}}
{{- end -}}
{{- range $where, $misplaced := dict
  "router" (pick .Values.router "ranks" "gpus" "hostCacheMib" "diskCache" "peerCache")
  "router.autoscaling" (pick (.Values.router.autoscaling | default dict) "follow" "target")
  "prefill.autoscaling" (pick .Values.prefill.autoscaling "targetCPUUtilizationPercentage")
  "decode.autoscaling" (pick .Values.decode.autoscaling "targetCPUUtilizationPercentage")
  "routes.grpc" (pick .Values.routes.grpc "timeouts") -}}
{{- with $misplaced -}}
{{- fail (printf "%s takes no %s" $where (keys . | sortAlpha | join " or ")) -}}
{{- end -}}
{{- end -}}
{{- include "kvrelay.claimNames" . -}}
{{- range list "router" "prefill" "decode" -}}
{{- include "kvrelay.checkRole" (list $ .) -}}
{{- include "kvrelay.checkArgs" (list $ .) -}}
{{- include "kvrelay.checkVolumes" (list $ .) -}}
{{- end -}}
{{- end -}}

{{/* These take a list of the root and a role. */}}
{{- define "kvrelay.checkRole" -}}
{{- $role := last . -}}
{{- $own := index (first .).Values $role -}}
{{- if regexMatch "^0%? 0%?$" (printf "%v %v" $own.maxSurge $own.maxUnavailable) -}}
{{- fail (printf "%s.maxSurge and %s.maxUnavailable can't both be 0" $role $role) -}}
{{- else if and $own.gpus (ne (int $own.gpus) (int $own.ranks)) -}}
{{- fail (printf "%s.gpus must be 0, or equal %s.ranks: each rank takes one GPU" $role $role) -}}
{{- else if hasKey (merge dict ($own.resources.limits | default dict) ($own.resources.requests | default dict)) "nvidia.com/gpu" -}}
{{- fail (printf "%s.gpus sets the limit of nvidia.com/gpu" $role) -}}
{{- end -}}
{{- end -}}

{{- define "kvrelay.checkArgs" -}}
{{- $role := last . -}}
{{- $own := index (first .).Values $role -}}
{{- range $where, $args := dict (print $role ".args") $own.args "podArgs" (first .).Values.podArgs -}}
{{- range $args -}}
{{- $flag := splitList "=" . | first | replace "_" "-" -}}
{{- if eq $flag "--peer-cache" -}}
{{- fail (printf "%s: set the role's peerCache in place of %s, so that the network policies allow it" $where $flag) -}}
{{- end -}}
{{- if regexMatch "^--(host|port|http-port|drain-seconds|tensor-parallel(-size)?|transfer)$" $flag -}}
{{- fail (printf "%s: %s is the chart's own to set" $where .) -}}
{{- else if regexMatch "^--pod-tls-(cert|key|ca)$" $flag -}}
{{- fail (printf "%s: set podTls in place of %s, so that the probes keep working" $where $flag) -}}
{{- else if and (eq $where "router.args") (eq $flag "--tls-cert") (not (first $).Values.tls.secret) -}}
{{- fail "router.args: set tls.secret in place of --tls-cert, so that the probes keep working" -}}
{{- else if and $own.gpus (eq $flag "--device") -}}
{{- fail (printf "%s.gpus sets --device" $role) -}}
{{- else if and (ne $where "podArgs") (regexMatch "^--(mtp|draft-model|model-draft|draft-quantize)$" $flag) -}}
{{- fail (printf "%s: both kinds of pod need the same %s, so set mtp, draftModel or draftQuantize" $where $flag) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- define "kvrelay.checkVolumes" -}}
{{- $role := last . -}}
{{- $own := index (first .).Values $role -}}
{{- $names := list -}}
{{- $paths := list -}}
{{- range include "kvrelay.volumes" . | fromYamlArray -}}
{{- $names = append $names .name -}}
{{- $paths = append $paths .mountPath -}}
{{- end -}}
{{- range $own.extraVolumes -}}
{{- if has .name $names -}}
{{- fail (printf "%s.extraVolumes: there is already a volume named %s" $role .name) -}}
{{- end -}}
{{- $names = append $names .name -}}
{{- end -}}
{{- range $own.extraVolumeMounts -}}
{{- if not (has .name $names) -}}
{{- fail (printf "%s.extraVolumeMounts: there is no volume named %s" $role .name) -}}
{{- else if has (clean .mountPath) $paths -}}
{{- fail (printf "%s.extraVolumeMounts: a volume is already mounted at %s" $role .mountPath) -}}
{{- end -}}
{{- $paths = append $paths (clean .mountPath) -}}
{{- end -}}
{{- end -}}
