providers:
  models:
    - name: qwen3-8b
      backend_refs:
        - endpoint: ${REPLICA_1:-127.0.0.1:8001}
        - endpoint: ${REPLICA_2:-127.0.0.1:8002}
