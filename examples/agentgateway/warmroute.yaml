providers:
  models:
    - name: simulated
      backend_refs:
        - endpoint: 127.0.0.1:8001
        - endpoint: 127.0.0.1:8002
