# Apply it after header-only.yaml. This policy replaces the one of the same name there.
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
        agents: [warmroute_agent]
        agent_token: change-me
---
# Lets the filter wait for the body. The listener's name is <namespace>/<gateway>/<listener>.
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
      name: llm/inference/http
      operation:
        op: add
        jsonPath: "..http_filters[?(@.name =~ /envoy.filters.http.wasm.*warmroute/)].typed_config.config"
        path: /allow_on_headers_stop_iteration
        value: true
---
# The same for XDSNameSchemeV2, where the name is tcp-<port>. One of the two finds no listener.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyPatchPolicy
metadata:
  name: warmroute-body-by-port
  namespace: llm
spec:
  targetRef: { group: gateway.networking.k8s.io, kind: Gateway, name: inference }
  type: JSONPatch
  jsonPatches:
    - type: type.googleapis.com/envoy.config.listener.v3.Listener
      name: tcp-80
      operation:
        op: add
        jsonPath: "..http_filters[?(@.name =~ /envoy.filters.http.wasm.*warmroute/)].typed_config.config"
        path: /allow_on_headers_stop_iteration
        value: true
