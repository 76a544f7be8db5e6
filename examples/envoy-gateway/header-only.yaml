# Envoy Gateway does not let the filter wait for the body, so it picks from the headers.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata:
  name: warmroute
  namespace: llm
spec:
  targetRefs:
    - { group: gateway.networking.k8s.io, kind: HTTPRoute, name: qwen3-8b }
  wasm:
    - name: warmroute
      failOpen: true
      code:
        type: HTTP
        http: { url: "https://files.example.com/warmroute.wasm" }
      config:
        header_only: true
        agents: [warmroute_agent]
        agent_token: change-me
---
# Clients must not steer requests themselves, or claim a key.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
metadata:
  name: warmroute
  namespace: llm
spec:
  targetRefs:
    - { group: gateway.networking.k8s.io, kind: Gateway, name: inference }
  # With the body, the filter holds up to 32 MiB of a request. Over HTTP/2 the windows limit that,
  # not the buffer.
  connection:
    bufferLimit: 40Mi
  http2:
    initialStreamWindowSize: 40Mi
    initialConnectionWindowSize: 40Mi
  headers:
    earlyRequestHeaders:
      remove:
        - x-gateway-destination-endpoint
        - x-warmroute-pool
        - x-prefiller-host-port
        - x-data-parallel-rank
        - x-encoder-hosts-ports
        - x-data-parallel-host-port
        - x-kv-cache-source-host-port
        - x-override-bootstrap-host
        - x-override-bootstrap-port
        - x-override-bootstrap-room
        - x-override-routed-dp-rank
        - x-override-disagg-prefill-dp-rank
        - x-warmroute-key-digest
---
# Follow the filter's pick, and balance by least request without one.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata:
  name: warmroute
  namespace: llm
spec:
  targetRefs:
    - { group: gateway.networking.k8s.io, kind: HTTPRoute, name: qwen3-8b }
  loadBalancer:
    type: LeastRequest
    endpointOverride:
      extractFrom:
        - header: x-gateway-destination-endpoint
  timeout:
    http: { requestTimeout: 0s, connectionIdleTimeout: 3s }
  retry:
    numRetries: 3
    # In these cases the replica has not seen the request.
    retryOn: { triggers: [connect-failure, refused-stream, reset-before-request] }
  circuitBreaker:
    maxConnections: 100000
    maxPendingRequests: 100000
    maxParallelRequests: 100000
    maxParallelRetries: 100000
---
# No policy has a field for a cluster that a wasm filter calls.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyPatchPolicy
metadata:
  name: warmroute-agent
  namespace: llm
spec:
  targetRef: { group: gateway.networking.k8s.io, kind: Gateway, name: inference }
  type: JSONPatch
  jsonPatches:
    - type: type.googleapis.com/envoy.config.cluster.v3.Cluster
      name: warmroute_agent
      operation:
        op: add
        path: ""
        value:
          name: warmroute_agent
          type: STRICT_DNS
          connect_timeout: 3s
          typed_extension_protocol_options:
            envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
              "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
              explicit_http_config: { http2_protocol_options: {} }
          load_assignment:
            cluster_name: warmroute_agent
            endpoints:
              - lb_endpoints:
                  - endpoint:
                      address:
                        socket_address:
                          address: warmroute-agent.llm.svc.cluster.local
                          port_value: 9700
