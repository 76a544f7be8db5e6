providers:
  models:
    - name: qwen3-8b
      # Longer than a scrape, KEDA's poll and the engine's start together.
      cold_start_wait: 5m
      backend_refs:
        - discovery: { service: qwen3-8b, namespace: llm }
