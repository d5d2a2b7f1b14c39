# On a shared OpenShift cluster: a private registry, an account of its own, an Ingress, and routers in every zone.
model: HuggingFaceTB/SmolLM2-360M-Instruct
global:
  imageRegistry: registry.example.com/ml
  imagePullSecrets: [registry]
commonLabels: { team: ml }
commonAnnotations: { example.com/owner: ml@example.com }
serviceAccount: { create: true }
fixedUser: false

ingress:
  enabled: true
  annotations: { haproxy.router.openshift.io/timeout: 1h }
  hosts: [{ host: llm.example.com }]
  tls: [{ hosts: [llm.example.com], secretName: llm-example-com }]

# Every role downloads through a proxy that has an authority of its own.
prefill: &proxied
  envFrom: [{ configMapRef: { name: proxy } }]
  env: [{ name: SSL_CERT_FILE, value: /trust/ca-bundle.crt }]
  extraVolumes: [{ name: trust, configMap: { name: trusted-ca } }]
  extraVolumeMounts: [{ name: trust, mountPath: /trust, readOnly: true }]
decode: *proxied
router:
  <<: *proxied
  autoscaling: { enabled: true, minReplicas: 3 }
  topologySpreadConstraints:
    - { maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: DoNotSchedule }
