# Alerts on the agent's /metrics. An agent on standby exports warmroute_ready 0 and raises none.
groups:
  - name: warmroute
    rules:
      - alert: WarmrouteRequestsFailing
        expr: |
          sum by (job, model) (rate(warmroute_requests_total{outcome=~"failed|stalled|refused"}[5m]))
            / sum by (job, model) (rate(warmroute_requests_total[5m])) > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Over 5% of requests for {{ $labels.model }} fail; `warmroute status` names the replicas.

      - alert: WarmrouteRequestsTurnedAway
        expr: |
          sum by (job, model) (rate(warmroute_requests_total{outcome="busy"}[5m]))
            / sum by (job, model) (rate(warmroute_requests_total[5m])) > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Over 5% of requests for {{ $labels.model }} find no room; add replicas, or raise the limits.

      - alert: WarmrouteRequestsWaiting
        expr: max by (job, model) (warmroute_pool_longest_wait_seconds) > 30
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Requests for {{ $labels.model }} keep waiting over 30 s at the gateway; add replicas.

      - alert: WarmrouteFailingOpen
        expr: |
          sum by (job, model) (rate(warmroute_decisions_total{reason=~"stale_telemetry|missing_telemetry|all_unhealthy|no_backend_candidates"}[5m]))
            / sum by (job, model) (rate(warmroute_decisions_total[5m])) > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Over 5% of requests for {{ $labels.model }} are left to Envoy's balancer.

      - alert: WarmrouteReplicaFailing
        expr: |
          max by (job, instance, replica) (
            warmroute_replica_fault{outcome="failed"} == 1 unless ignoring (outcome) warmroute_replica_cordoned == 1
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.replica }} is failing: read the engine's log, and restart it if the error persists."

      - alert: WarmrouteReplicaRefusing
        expr: |
          max by (job, instance, replica) (
            warmroute_replica_fault{outcome="refused"} == 1 unless ignoring (outcome) warmroute_replica_cordoned == 1
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.replica }} is refusing: for 401 or 403 give its ref a key; for 404 check the model's name or adapter."

      - alert: WarmrouteReplicaStalled
        expr: |
          max by (job, instance, replica) (
            warmroute_replica_fault{outcome="stalled"} == 1 unless ignoring (outcome) warmroute_replica_cordoned == 1
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.replica }} is stalled: restart the engine."

      - alert: WarmrouteReplicaStale
        expr: |
          min by (job, instance, replica) (warmroute_replica_fresh == 0 unless warmroute_replica_cordoned == 1)
            and on (job, instance) warmroute_ready == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.replica }} has no fresh telemetry; `warmroute status` gives the cause."

      - alert: WarmrouteNoGateway
        expr: warmroute_gateways == 0 and warmroute_ready == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No gateway is connected to {{ $labels.instance }}, so none gets its telemetry.

      - alert: WarmrouteNoAgent
        expr: absent(warmroute_ready == 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No agent is ready, so gateways fail open and report no decisions.

      - alert: WarmrouteProblem
        expr: warmroute_problems > 0 and warmroute_ready == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has a standing problem; `warmroute status` names it."
