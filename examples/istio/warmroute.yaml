# The agent's config, which goes under `config` in the chart's values. The chart adds the token.
# It must list the pod addresses that the gateway's cluster has.
providers:
  models:
    - name: qwen3-8b
      backend_refs:
        - discovery: { service: qwen3-8b, namespace: llm }
