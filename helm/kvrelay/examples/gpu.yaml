# A GPU for each pod, a gated model, an API key and TLS. Only pods get the Dockerfile's cuda target.
model: meta-llama/Llama-3.1-8B-Instruct

hubToken: { secret: hugging-face }
apiKey: { secret: kvrelay-api-key }
tls: { secret: kvrelay-tls }

prefill: &gpu
  replicas: 2
  image: { tag: 0.1.0-cuda }
  gpus: 1
  resources:
    limits: { cpu: 4, memory: 32Gi, ephemeral-storage: 41Gi }
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  # So that an upgrade needs no spare GPU.
  maxSurge: 0
  maxUnavailable: 1
decode: *gpu
