# Qwen3.8-Flash-Next with NVFP4 experts, on two GPUs for each pod. docs/sizing.md works these numbers out.
model: /models/Qwen3.8-Flash-Next-NVFP4
modelVolume:
  persistentVolumeClaim: { claimName: models }
copyToCache: true
transfer: nixl

prefill: &pod
  replicas: 2
  image: { tag: 0.1.0-cuda }
  ranks: 2
  gpus: 2
  # NIXL needs RDMA between GPU pods: add your device plugin's resource to the limits, or else set transfer: grpc.
  resources:
    limits: { cpu: 8, memory: 96Gi, ephemeral-storage: 200Gi }
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  maxSurge: 0
  maxUnavailable: 1
decode:
  <<: *pod
  replicas: 4
