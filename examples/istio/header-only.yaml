# Untested: written from Istio's API. A WasmPlugin cannot let the filter pause for the body.
apiVersion: extensions.istio.io/v1alpha1
kind: WasmPlugin
metadata:
  name: warmroute
  namespace: llm
spec:
  targetRefs:
    - { group: gateway.networking.k8s.io, kind: Gateway, name: inference }
  url: https://files.example.com/warmroute.wasm
  phase: STATS
  failStrategy: FAIL_RELOAD
  pluginConfig:
    header_only: true
    agents: ["outbound|9700||warmroute-agent.llm.svc.cluster.local"]
    agent_token: change-me
    paths: [/v1/chat/completions, /v1/completions]
