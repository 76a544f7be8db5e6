# promtool test rules deploy/prometheus/alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a healthy fleet with a standby and a cordoned replica raises nothing
    interval: 1m
    input_series:
      - { series: 'warmroute_ready{instance="leader"}', values: 1x20 }
      - { series: 'warmroute_gateways{instance="leader"}', values: 2x20 }
      - { series: 'warmroute_problems{instance="leader"}', values: 0x20 }
      - { series: 'warmroute_ready{instance="standby"}', values: 0x20 }
      - { series: 'warmroute_gateways{instance="standby"}', values: 0x20 }
      - { series: 'warmroute_replica_fresh{instance="leader",replica="a"}', values: 0x20 }
      - { series: 'warmroute_replica_cordoned{instance="leader",replica="a"}', values: 1x20 }
      - { series: 'warmroute_decisions_total{model="m",reason="least_load"}', values: 0+100x20 }
      - { series: 'warmroute_decisions_total{model="m",reason="stale_telemetry"}', values: 0+1x20 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 20m, exp_samples: [] }

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - { series: 'warmroute_ready{instance="leader"}', values: 1x20 0x10 }
      - { series: 'warmroute_gateways{instance="leader"}', values: 0x20 }
      - { series: 'warmroute_problems{instance="leader"}', values: 1x20 }
      - { series: 'warmroute_replica_fresh{instance="leader",replica="a"}', values: 0x20 }
      - { series: 'warmroute_replica_cordoned{instance="leader",replica="a"}', values: 0x20 }
      - { series: 'warmroute_decisions_total{model="m",reason="least_load"}', values: 0+100x20 }
      - { series: 'warmroute_decisions_total{model="m",reason="stale_telemetry"}', values: 0+20x20 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="WarmrouteFailingOpen"}', value: 1 }
          - { labels: '{alertname="WarmrouteReplicaStale"}', value: 1 }
          - { labels: '{alertname="WarmrouteNoGateway"}', value: 1 }
          - { labels: '{alertname="WarmrouteProblem"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="WarmrouteNoAgent"}', value: 1 }
