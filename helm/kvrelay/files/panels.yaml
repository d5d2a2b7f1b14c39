# The dashboard's panels. Each query is listed under its legend.
panels:
  - title: Requests
    unit: reqps
    queries:
      "{{outcome}}": sum by (outcome) (rate(kvrelay_router_requests_total{OURS}[5m]))
  - title: Time to first token
    unit: s
    queries:
      p50: histogram_quantile(0.5, sum by (le) (rate(kvrelay_router_time_to_first_token_seconds_bucket{OURS}[5m])))
      p99: histogram_quantile(0.99, sum by (le) (rate(kvrelay_router_time_to_first_token_seconds_bucket{OURS}[5m])))
  - title: Gap between tokens
    unit: s
    queries:
      p50: histogram_quantile(0.5, sum by (le) (rate(kvrelay_router_token_gap_seconds_bucket{OURS}[5m])))
      p99: histogram_quantile(0.99, sum by (le) (rate(kvrelay_router_token_gap_seconds_bucket{OURS}[5m])))
  - title: Tokens a second
    unit: short
    queries:
      generated: sum(rate(kvrelay_pod_generated_tokens_total{OURS}[5m]))
      "prefill, on {{role}} pods": sum by (role) (rate(kvrelay_pod_prefill_tokens_total{OURS}[5m]))
  - title: Backlog tokens
    unit: short
    queries:
      "{{pod}}": kvrelay_pod_backlog_tokens{OURS}
  - title: Page use
    unit: percentunit
    queries:
      "{{pod}}": kvrelay_pod_page_use{OURS}
  - title: Sequences
    unit: short
    queries:
      "running on {{role}} pods": sum by (role) (kvrelay_pod_running{OURS})
      "waiting on {{role}} pods": sum by (role) (kvrelay_pod_waiting{OURS})
  - title: Hit rates
    unit: percentunit
    queries:
      prefix cache: >-
        sum(rate(kvrelay_router_cached_tokens_total{OURS}[5m])) / sum(rate(kvrelay_router_prompt_tokens_total{OURS}[5m]))
      drafts: >-
        sum(rate(kvrelay_pod_accepted_tokens_total{OURS}[5m])) / sum(rate(kvrelay_pod_drafted_tokens_total{OURS}[5m]))
  - title: Transfers
    unit: Bps
    queries:
      received: sum(rate(kvrelay_pod_transfer_received_bytes_total{OURS}[5m]))
  - title: Ready pods
    unit: short
    queries:
      "{{role}}": sum by (role) (min by (address, role) (kvrelay_router_pod_ready{OURS}))
      "{{role}}, desired": max by (role) (kvrelay_router_desired_pods{OURS})
  - title: Step time, p99
    unit: s
    queries:
      "{{pod}}": histogram_quantile(0.99, sum by (le, pod) (rate(kvrelay_pod_step_seconds_bucket{OURS}[5m])))
  - title: Disturbances
    unit: ops
    queries:
      migrations: sum(rate(kvrelay_router_migrations_total{OURS}[5m]))
      failed transfers: sum(rate(kvrelay_pod_transfer_failures_total{OURS}[5m]))
      pauses: sum(rate(kvrelay_pod_pauses_total{OURS}[5m]))
  - title: Cache tiers
    unit: bytes
    queries:
      "{{tier}}, {{pod}}": sum by (tier, pod) (kvrelay_pod_tier_bytes{OURS})
  - title: Tokens a second from cache tiers
    unit: short
    queries:
      "{{tier}}": sum by (tier) (rate(kvrelay_pod_tier_hit_tokens_total{OURS}[5m]))
