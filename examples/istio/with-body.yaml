# Untested: written from Istio's API. Use it in place of header-only.yaml, with the module mounted
# into the gateway's pods.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: warmroute
  namespace: llm
spec:
  targetRefs:
    - { group: gateway.networking.k8s.io, kind: Gateway, name: inference }
  configPatches:
    - applyTo: LISTENER
      match: { context: GATEWAY }
      patch:
        operation: MERGE
        # The filter holds up to 32 MiB of a body.
        value: { per_connection_buffer_limit_bytes: 41943040 }
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter: { name: envoy.filters.http.router }
      patch:
        operation: INSERT_BEFORE
        value:
          name: warmroute
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
            config:
              vm_config:
                vm_id: warmroute
                runtime: envoy.wasm.runtime.v8
                code: { local: { filename: /etc/warmroute/warmroute.wasm } }
              allow_on_headers_stop_iteration: true
              failure_policy: FAIL_RELOAD
              configuration:
                "@type": type.googleapis.com/google.protobuf.StringValue
                value: |
                  {"agents": ["outbound|9700||warmroute-agent.llm.svc.cluster.local"],
                   "agent_token": "change-me",
                   "paths": ["/v1/chat/completions", "/v1/completions"]}
