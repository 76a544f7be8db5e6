# The agent's config. It must list the pod addresses that the gateway's cluster has.
providers:
  models:
    - name: qwen3-8b
      backend_refs:
        - discovery: { service: qwen3-8b, namespace: llm }
warmroute:
  agent:
    token: change-me # or token_env, token_file
