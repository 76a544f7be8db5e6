# Both ways of loading the filter need this file.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: warmroute-routing
  namespace: llm
spec:
  targetRefs:
    - { group: gateway.networking.k8s.io, kind: Gateway, name: inference }
  configPatches:
    # Clients must not steer requests themselves, or claim a key.
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter: { name: envoy.filters.network.http_connection_manager }
      patch:
        operation: INSERT_FIRST
        value:
          name: warmroute.strip
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
            mutations:
              request_mutations:
                - remove: x-gateway-destination-endpoint
                - remove: x-warmroute-pool
                - remove: x-prefiller-host-port
                - remove: x-data-parallel-rank
                - remove: x-encoder-hosts-ports
                - remove: x-data-parallel-host-port
                - remove: x-kv-cache-source-host-port
                - remove: x-override-bootstrap-host
                - remove: x-override-bootstrap-port
                - remove: x-override-bootstrap-room
                - remove: x-override-routed-dp-rank
                - remove: x-override-disagg-prefill-dp-rank
                - remove: x-warmroute-key-digest
    # Try the filter's runners-up when its pick fails.
    - applyTo: HTTP_ROUTE
      match:
        context: GATEWAY
        routeConfiguration:
          # <namespace>.<HTTPRoute>.<rule's position>, or the rule's name if it has one.
          vhost: { route: { name: llm.qwen3-8b.0 } }
      patch:
        operation: MERGE
        value:
          route:
            retry_policy:
              # In the first three cases the replica has not seen the request. The
              # filter asks for any other retry with this header.
              retry_on: connect-failure,refused-stream,reset-before-request,retriable-headers
              retriable_headers: [{ name: x-warmroute-retry, present_match: true }]
              num_retries: 10
              retry_back_off: { base_interval: 0.002s, max_interval: 0.05s }
    # Follow the filter's pick. Istio's own override reads only metadata, which wasm cannot write.
    - applyTo: CLUSTER
      match:
        context: GATEWAY
        cluster: { service: qwen3-8b.llm.svc.cluster.local }
      patch:
        operation: MERGE
        value:
          load_balancing_policy:
            policies:
              - typed_extension_config:
                  name: envoy.load_balancing_policies.override_host
                  typed_config:
                    "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.override_host.v3.OverrideHost
                    override_host_sources: [{ header: x-gateway-destination-endpoint }]
                    fallback_policy:
                      policies:
                        - typed_extension_config:
                            name: envoy.load_balancing_policies.least_request
                            typed_config:
                              "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.least_request.v3.LeastRequest
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: qwen3-8b
  namespace: llm
spec:
  host: qwen3-8b.llm.svc.cluster.local
  trafficPolicy:
    loadBalancer:
      # Envoy refuses a cluster that has both locality weights and a load_balancing_policy.
      localityLbSetting: { enabled: false }
    connectionPool:
      http: { idleTimeout: 3s }
    outlierDetection: { consecutive5xxErrors: 5, interval: 1s, baseEjectionTime: 3s }
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: warmroute-agent
  namespace: llm
spec:
  host: warmroute-agent.llm.svc.cluster.local
  trafficPolicy:
    connectionPool:
      http: { h2UpgradePolicy: UPGRADE }
