providers:
  models:
    - name: first
      backend_refs:
        - endpoint: ${FIRST_REPLICA:-127.0.0.1:8001}
    - name: second
      backend_refs:
        - endpoint: ${SECOND_REPLICA:-127.0.0.1:8002}
