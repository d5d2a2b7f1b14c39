# Two prefill and two decode pods on CPUs, with monitoring, autoscaling and a route.
model: HuggingFaceTB/SmolLM2-360M-Instruct
ttftTargetMs: 5000
itlTargetMs: 160

prefill:
  resources:
    limits: { cpu: 8, memory: 12Gi }
  autoscaling: { enabled: true, minReplicas: 2, follow: desiredPods }
decode:
  resources:
    limits: { cpu: 4, memory: 12Gi }
  autoscaling: { enabled: true, minReplicas: 2, follow: desiredPods }

serviceMonitor: { enabled: true }
alerts: { enabled: true }
dashboard: { enabled: true }

routes:
  http:
    parentRefs: [{ name: gateway }]
    hostnames: [llm.example.com]
  grpc:
    parentRefs: [{ name: gateway }]
    hostnames: [grpc.llm.example.com]
