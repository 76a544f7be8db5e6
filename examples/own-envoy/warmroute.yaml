providers:
  models:
    - name: qwen3-8b
      backend_refs:
        - endpoint: 127.0.0.1:8001
        - endpoint: 127.0.0.1:8002
