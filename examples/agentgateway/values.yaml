# Values for deploy/helm/warmroute, to serve as the picker of inference-pool.yaml.
image:
  repository: registry.example.com/warmroute
gateway:
  replicas: 0
agent:
  inferencePools: true
config:
  providers:
    models:
      - name: qwen3-8b
        backend_refs:
          - discovery: {inference_pool: qwen3-8b}
