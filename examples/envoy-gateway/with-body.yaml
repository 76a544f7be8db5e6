# Untested: written from Envoy Gateway's API. Apply it, and only then remove `header_only` from
# header-only.yaml: without this patch a filter that pauses for the body hangs its request.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyPatchPolicy
metadata:
  name: warmroute-body
  namespace: llm
spec:
  targetRef: { group: gateway.networking.k8s.io, kind: Gateway, name: inference }
  type: JSONPatch
  jsonPatches:
    - type: type.googleapis.com/envoy.config.listener.v3.Listener
      # <namespace>/<gateway>/<listener>; `egctl config envoy-proxy listener` shows the name.
      name: llm/inference/http
      operation:
        op: add
        jsonPath: "..http_filters[?(@.name =~ /envoy.filters.http.wasm.*warmroute/)].typed_config.config"
        path: /allow_on_headers_stop_iteration
        value: true
