# The part of a semantic-router config that warmroute reads. Use your own file in its place.
version: v0.3
providers:
  models:
    - name: small
      provider_model_id: Qwen/Qwen3-8B
      backend_refs:
        - name: small-1
          endpoint: 127.0.0.1:8001
        - name: small-2
          endpoint: 127.0.0.1:8002
    - name: large
      provider_model_id: Qwen/Qwen3-32B
      backend_refs:
        - name: large-1
          endpoint: 127.0.0.1:8003
        - name: large-2
          endpoint: 127.0.0.1:8004
