# No prefill pods, and a model from a volume. Small chunks keep a long prompt from stalling live streams.
model: /models/SmolLM2-360M-Instruct
modelVolume:
  persistentVolumeClaim: { claimName: models }

router:
  args: [--itl-target-ms=200]
prefill:
  replicas: 0
decode:
  replicas: 2
  resources:
    limits: { cpu: 8, memory: 12Gi }
