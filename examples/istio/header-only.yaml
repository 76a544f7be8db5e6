# A WasmPlugin cannot let the filter wait for the body, so it picks from the headers.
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
  # With any other strategy, Istio denies every request if the module cannot be downloaded.
  failStrategy: FAIL_OPEN
  pluginConfig:
    header_only: true
    agents: ["outbound|9700||warmroute-agent.llm.svc.cluster.local"]
    agent_token: change-me
    paths: [/v1/chat/completions, /v1/completions, /v1/responses, /v1/messages]
    # The plugin sees these paths on every host name, so it leaves what it does not know to Istio.
    refuse: false
