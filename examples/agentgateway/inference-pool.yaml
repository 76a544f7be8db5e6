apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: qwen3-8b
  namespace: llm
spec:
  selector:
    matchLabels: {app: qwen3-8b}
  targetPorts: [{number: 8000}]
  endpointPickerRef:
    # The chart makes this Service. Its name keeps each pick within this pool.
    name: picker-for-qwen3-8b
    port: {number: 9002}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: qwen3-8b
  namespace: llm
spec:
  parentRefs: [{name: inference}]
  rules:
    # The picker routes any path, so this list is what keeps an engine's other routes private.
    - matches:
        - path: {type: Exact, value: /v1/chat/completions}
        - path: {type: Exact, value: /v1/completions}
        - path: {type: PathPrefix, value: /v1/responses}
        - path: {type: Exact, value: /v1/messages}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: qwen3-8b}
