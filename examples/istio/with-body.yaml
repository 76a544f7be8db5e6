# Use it in place of header-only.yaml, once module.yaml has put the module into the pods.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: warmroute
  namespace: llm
spec:
  targetRefs:
    - { group: gateway.networking.k8s.io, kind: Gateway, name: inference }
  configPatches:
    # The filter holds up to 32 MiB of a body. Over HTTP/2 the windows limit that, not the buffer.
    - applyTo: LISTENER
      match: { context: GATEWAY }
      patch:
        operation: MERGE
        value: { per_connection_buffer_limit_bytes: 41943040 }
    - applyTo: NETWORK_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter: { name: envoy.filters.network.http_connection_manager }
      patch:
        operation: MERGE
        value:
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
            http2_protocol_options:
              initial_stream_window_size: 41943040
              initial_connection_window_size: 41943040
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
                code: { local: { filename: /var/local/warmroute/warmroute.wasm } }
              allow_on_headers_stop_iteration: true
              failure_policy: FAIL_RELOAD
              reload_config: { backoff: { base_interval: 0.01s } }
              configuration:
                "@type": type.googleapis.com/google.protobuf.StringValue
                value: |
                  {"agents": ["outbound|9700||warmroute-agent.llm.svc.cluster.local"],
                   "agent_token": "change-me",
                   "paths": ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"],
                   "refuse": false, "pauses": true, "retries": true}
    # The same module again, to retry a failure before the first token.
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter: { name: envoy.filters.http.router }
      patch:
        operation: MERGE
        value:
          name: envoy.filters.http.router
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
            upstream_http_filters:
              - name: warmroute_retries
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
                  config:
                    name: warmroute_retries
                    vm_config:
                      vm_id: warmroute
                      runtime: envoy.wasm.runtime.v8
                      code: { local: { filename: /var/local/warmroute/warmroute.wasm } }
                    allow_on_headers_stop_iteration: true
                    failure_policy: FAIL_RELOAD
                    reload_config: { backoff: { base_interval: 0.01s } }
                    configuration:
                      "@type": type.googleapis.com/google.protobuf.StringValue
                      value: '{"role": "upstream"}'
              - name: envoy.filters.http.upstream_codec
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec
