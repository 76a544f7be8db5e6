# Scales one model's engines on warmroute's metrics. The largest count that a trigger asks for wins.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: qwen3-8b
  namespace: llm
spec:
  scaleTargetRef:
    name: qwen3-8b # the engines' Deployment
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  cooldownPeriod: 600
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # An engine takes minutes to start, and saturation stays high until it has.
        scaleUp:
          policies: [{ type: Pods, value: 2, periodSeconds: 180 }]
        # A replica that goes takes its cache with it.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{ type: Pods, value: 1, periodSeconds: 300 }]
  # Each query takes the greatest value, since an agent on standby exports zeros.
  # With no agent to scrape, `ignoreNullValues` makes that an error rather than an idle model.
  triggers:
    # One replica for every 16 requests that wait. The first such request ends a scale to zero.
    - type: prometheus
      name: waiting
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: max(warmroute_pool_waiting_requests{model="qwen3-8b"})
        threshold: "16"
        ignoreNullValues: "false"
    # More replicas while over 70% of them have enough waiting to stay busy, and fewer below that.
    - type: prometheus
      name: saturation
      metricType: Value
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: max(avg_over_time(warmroute_pool_saturation{model="qwen3-8b"}[2m]))
        threshold: "0.7"
        ignoreNullValues: "false"
    # Under light load the other two are 0. This keeps one replica while the model is in use.
    - type: prometheus
      name: in-use
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: sgn(max(warmroute_pool_in_flight_requests{model="qwen3-8b"}) + sum(increase(warmroute_requests_total{model="qwen3-8b"}[5m])))
        threshold: "1"
        ignoreNullValues: "false"
