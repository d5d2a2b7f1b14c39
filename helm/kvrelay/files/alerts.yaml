groups:
  - name: kvrelay
    rules:
      - alert: KvrelayNoDecodePod
        expr: (sum(kvrelay_router_pod_ready{OURS, role="decode"}) or vector(0)) == 0
        for: 5m
        labels: { severity: critical, WHOSE }
        annotations:
          summary: No router has a ready decode pod, so requests fail.
      - alert: KvrelayPodNotUsed
        expr: min by (address, role) (kvrelay_router_pod_ready{OURS}) == 0
        for: 1h
        labels: { severity: warning, WHOSE }
        annotations:
          summary: A router can't use the {{ $labels.role }} pod {{ $labels.address }}. Its /status says why.
      - alert: KvrelayRequestsFail
        expr: >-
          sum(rate(kvrelay_router_requests_total{OURS, outcome=~"failed|unavailable"}[5m]))
          > 0.01 * sum(rate(kvrelay_router_requests_total{OURS}[5m]))
        for: 5m
        labels: { severity: critical, WHOSE }
        annotations:
          summary: More than 1% of requests fail through no fault of their own.
      - alert: KvrelayOverloaded
        expr: sum(rate(kvrelay_router_requests_total{OURS, outcome="overloaded"}[5m])) > 0
        for: 10m
        labels: { severity: warning, WHOSE }
        annotations:
          summary: Routers are turning requests away.
      - alert: KvrelaySlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (le) (rate(kvrelay_router_time_to_first_token_seconds_bucket{OURS}[5m])))
          > FIRST_TOKEN_SECONDS
        for: 15m
        labels: { severity: warning, WHOSE }
        annotations:
          summary: First tokens are slow. Look at the prefill pods' backlog.
      - alert: KvrelaySlowStreams
        expr: >-
          histogram_quantile(0.99, sum by (le) (rate(kvrelay_router_token_gap_seconds_bucket{OURS}[5m])))
          > TOKEN_GAP_SECONDS
        for: 15m
        labels: { severity: warning, WHOSE }
        annotations:
          summary: Streams stall. Look at the decode pods' page use and pauses.
      - alert: KvrelayTransfersFail
        expr: >-
          sum(rate(kvrelay_pod_transfer_failures_total{OURS}[5m]))
          > 0.05 * sum(rate(kvrelay_pod_transfers_total{OURS}[5m]))
        for: 15m
        labels: { severity: warning, WHOSE }
        annotations:
          summary: Transfers fail, so decode pods may be computing long prompts themselves.
