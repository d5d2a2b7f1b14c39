# A Hugging Face id, owner/repo:Q4_K_M, or a folder or GGUF file under /models if modelVolume is set. It is also
# the served model's name, unless servedModelNames lists others.
model: ""
# In place of the model's own: a Hugging Face id, or a folder or tokenizer.json under /models.
tokenizer: ""
# A branch, tag or commit of a model on the hub. With a commit, pods that start later get the same weights.
revision: ""
servedModelNames: []
# The text of a Jinja template, in place of the model's own: --set-file chatTemplate=FILE.
chatTemplate: ""
# The most tokens in a prompt and its answer, such as 4096 or 32K. 0 is the model's context.
maxModelLen: 0
# Replies carry the experts that each token was routed to. Only for a model with experts.
returnRoutedExperts: false
# The origins of web pages that may call the API, such as https://example.com, or "*" for all.
corsOrigins: []

# No image is published. docs/kubernetes.md says how to build one. Each role's `image` can replace these fields.
image:
  repository: kvrelay
  tag: "" # the chart's appVersion. TAG@sha256:DIGEST pins a digest
  pullPolicy: IfNotPresent
  pullSecrets: []

# An umbrella chart may also set these. They have no default, which would win over its own `tags` and conditions.
#   enabled: false                        renders nothing
#   global.imageRegistry: HOST[/PATH]     replaces the registry in each repository, or goes before it
#   global.imagePullSecrets: [NAME]       joins pullSecrets. An entry may also be {name: NAME}

# Objects are named RELEASE-NAME, where NAME is kvrelay, or the chart's alias. The first replaces NAME, which is also
# in the selectors, and the second the whole.
nameOverride: ""
fullnameOverride: ""
# For every object and pod.
commonLabels: {}
commonAnnotations: {}

# For the roles that have no serviceAccountName. With no name, one that is created is named as the other objects are.
# kvrelay itself needs no token.
serviceAccount: { create: false, name: "", labels: {}, annotations: {}, automount: false }
# Pods run as user and group 10001. false leaves the choice to the cluster, as OpenShift demands.
fixedUser: true

# Any volume source, such as {persistentVolumeClaim: {claimName: models}}. It is mounted read-only at /models.
modelVolume: {}
# A GGUF file under /models, for --ngram-table.
ngramTable: ""
# Pods first copy the model's folder or GGUF parts, and the table, from modelVolume to cacheVolume. An n-gram table
# is read at random, so it needs a local disk.
copyToCache: false
# Any volume source, for downloads, copies and compiled kernels. The default is an emptyDir.
cacheVolume: {}
sharedMemory: 1Gi

# Each names a Secret that exists, and a key in it.
hubToken: { secret: "", key: token }
apiKey: { secret: "", key: api-key }
# With no Secret named, the chart makes one up at install and keeps it through upgrades.
podSecret: { enabled: true, secret: "", key: pod-secret }
# A kubernetes.io/tls Secret for the router's ports. `helm test` and Prometheus trust its caKey, or with "" the
# usual authorities, and expect it to name NAME.NAMESPACE.svc.
tls: { secret: "", caKey: ca.crt }
# Mutual TLS on every call to a pod. Give a Secret with tls.crt, tls.key and ca.crt, or else a cert-manager issuer,
# such as {name: kvrelay, kind: Issuer}, and perhaps the duration and renewBefore of its certificate.
podTls: { secret: "", issuerRef: {}, duration: "", renewBefore: "" }

logFormat: json
# debug, info, warning, error or critical.
logLevel: info
# With an endpoint, such as http://collector.monitoring:4317, routers send traces there. $(NODE_IP) is their node.
# The protocol is grpc or http/protobuf, by default as the port suggests. serviceName is by default the Service's.
# The Secret holds headers as NAME=VALUE,... Other OTEL_* variables go in `router.env`.
tracing: { endpoint: "", protocol: "", serviceName: "", sampleRatio: 1, headers: { secret: "", key: headers } }
# Flags for both kinds of pod, such as [--dtype=bfloat16]. Those that shape the pages must be the same on both.
podArgs: []
# --quantize (none, int8 or int4) and --kv-cache-dtype (auto or int8), for both kinds of pod.
quantize: none
kvCacheDtype: auto
# Guess tokens ahead with the model's own multi-token prediction layer, or with a smaller model, which is named as
# `model` is. draftQuantize (none, int8 or int4) is the latter's `quantize`. Both kinds of pod get these.
mtp: false
draftModel: ""
draftQuantize: ""
# How pages travel: grpc, or nixl, which needs the image's cuda target and lets pods reach all of each other's ports.
# auto comes to grpc between pods that share no memory.
transfer: grpc
# What placement and kvrelay_router_desired_pods aim for: the time to a first token, and between tokens. 0 is unset.
ttftTargetMs: 0
itlTargetMs: 0

router:
  replicas: 2
  # Any fields of `image` above.
  image: {}
  args: []
  # A variable here replaces the chart's own of that name.
  env: []
  envFrom: []
  startupSeconds: 300
  # The pause lets Services drop it first. It must drain for at least as long as the pods.
  preStopSeconds: 10
  drainSeconds: 120
  resources:
    requests: { cpu: 500m, memory: 512Mi }
    limits: { memory: 2Gi }
  maxSurge: 1
  maxUnavailable: 0
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""
  serviceAccountName: ""
  # One without a labelSelector gets the role's own. With none, pods prefer different nodes.
  topologySpreadConstraints: []
  # The pod's and the container's. Each field replaces the chart's own, which meet the `restricted` level.
  podSecurityContext: {}
  securityContext: {}
  # They run before copyToCache's, and may mount the chart's volumes `cache` and `models`.
  initContainers: []
  extraVolumes: []
  extraVolumeMounts: []
  # The target is a share of the CPU request. For any role, `metrics` and `behavior` replace the chart's own.
  autoscaling: { enabled: false, minReplicas: 2, maxReplicas: 8, targetCPUUtilizationPercentage: 80 }

prefill:
  # 0, without autoscaling, has the decode pods compute every prompt.
  replicas: 1
  # The processes of each pod, for tensor parallelism, and its NVIDIA GPUs: none, or one for each rank.
  ranks: 1
  gpus: 0
  image: {}
  args: []
  env: []
  envFrom: []
  # To download and load the model.
  startupSeconds: 3600
  preStopSeconds: 3
  drainSeconds: 30
  # Where a pod keeps the prefixes that leave its KV pool. Host memory counts toward its memory limit.
  hostCacheMib: 0
  # The volume is any volume source, by default an emptyDir. A size of 0 is --disk-cache-mib's default.
  diskCache: { enabled: false, sizeMib: 0, volume: {} }
  # Pods that have this fetch prefixes from each other, and so may reach each other's gRPC port.
  peerCache: false
  # The CPU limit sets the number of kernel threads.
  resources:
    limits: { cpu: 2, memory: 8Gi }
  maxSurge: 1
  maxUnavailable: 0
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""
  serviceAccountName: ""
  topologySpreadConstraints: []
  podSecurityContext: {}
  securityContext: {}
  initContainers: []
  extraVolumes: []
  extraVolumeMounts: []
  # It follows `load`, through the custom metrics API, or `desiredPods`, through the external one. The target is for
  # `load`: the tokens that a pod has yet to compute.
  autoscaling: { enabled: false, minReplicas: 1, maxReplicas: 8, follow: load, target: 4096 }

decode:
  replicas: 1
  ranks: 1
  gpus: 0
  image: {}
  args: []
  env: []
  envFrom: []
  startupSeconds: 3600
  preStopSeconds: 3
  drainSeconds: 60
  hostCacheMib: 0
  diskCache: { enabled: false, sizeMib: 0, volume: {} }
  peerCache: false
  resources:
    limits: { cpu: 2, memory: 8Gi }
  maxSurge: 1
  maxUnavailable: 0
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""
  serviceAccountName: ""
  topologySpreadConstraints: []
  podSecurityContext: {}
  securityContext: {}
  initContainers: []
  extraVolumes: []
  extraVolumeMounts: []
  # The target is the share of a pod's pages that requests hold.
  autoscaling: { enabled: false, minReplicas: 1, maxReplicas: 8, follow: load, target: 0.7 }

# The routers' Service. It also takes clusterIP, externalIPs, ipFamilies, ipFamilyPolicy, sessionAffinity,
# sessionAffinityConfig, externalTrafficPolicy, internalTrafficPolicy, trafficDistribution, loadBalancerClass,
# loadBalancerIP and loadBalancerSourceRanges.
service:
  type: ClusterIP
  grpcPort: 50051
  httpPort: 8000
  # 0 lets the cluster choose.
  grpcNodePort: 0
  httpNodePort: 0
  labels: {}
  annotations: {}

disruptionBudget: { enabled: true }

networkPolicy:
  enabled: true
  # Who may reach the pods' metrics port, if serviceMonitor is on.
  metricsFrom:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }

# These two need the Prometheus operator. The labels are those that it selects by.
serviceMonitor: { enabled: false, interval: 15s, labels: {} }
alerts: { enabled: false, firstTokenSeconds: 10, tokenGapSeconds: 0.5, labels: {} }
# A ConfigMap for Grafana's sidecar.
dashboard: { enabled: false, labels: { grafana_dashboard: "1" } }

# Gateway API routes. Each is made if it has parentRefs. The two kinds can't share a hostname. Unless `matches` and
# `timeouts` say otherwise, the HTTP one passes only /v1, with no time limit.
routes:
  http: { parentRefs: [], hostnames: [], matches: [], filters: [], timeouts: {}, labels: {}, annotations: {} }
  grpc: { parentRefs: [], hostnames: [], matches: [], filters: [], labels: {}, annotations: {} }

# An Ingress for each port, as controllers need other annotations for gRPC. An entry of `hosts` is
# {host: NAME, paths: [{path: PATH, pathType: Prefix}]}. The default path is /v1 for HTTP, and / for gRPC.
ingress: { enabled: false, className: "", hosts: [], tls: [], labels: {}, annotations: {} }
grpcIngress: { enabled: false, className: "", hosts: [], tls: [], labels: {}, annotations: {} }
