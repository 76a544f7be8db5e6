# For a route to an InferencePool whose picker is warmroute's. It needs none of the other files.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: warmroute-picker
  namespace: llm
spec:
  targetRefs:
    - { group: gateway.networking.k8s.io, kind: Gateway, name: inference }
  configPatches:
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
            retry_policy: { retry_on: "connect-failure,refused-stream,reset-before-request" }
          typed_per_filter_config:
            # This replaces Istio's own entry, and differs from it only in `authority`. Without one,
            # Envoy sends the cluster's name, which is no valid host name, and every call fails.
            envoy.filters.http.ext_proc:
              "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute
              overrides:
                grpc_service:
                  envoy_grpc:
                    cluster_name: outbound|9002||picker-for-qwen3-8b.llm.svc.cluster.local
                    authority: picker-for-qwen3-8b.llm.svc.cluster.local
                # True where the InferencePool has `failureMode: FailOpen`.
                failure_mode_allow: false
                processing_mode:
                  request_header_mode: SEND
                  request_body_mode: FULL_DUPLEX_STREAMED
                  request_trailer_mode: SEND
                  response_header_mode: SEND
                  response_body_mode: FULL_DUPLEX_STREAMED
                  response_trailer_mode: SEND
