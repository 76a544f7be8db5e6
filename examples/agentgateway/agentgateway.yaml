# Written from agentgateway's source and not run with it. It needs v1.2.0 or later.
binds:
  - port: 8080
    listeners:
      - name: llm
        protocol: HTTP
        routes:
          - name: inference
            # The picker routes any path, so this list is what keeps an engine's other routes private.
            matches:
              - path: {exact: /v1/chat/completions}
              - path: {exact: /v1/completions}
              - path: {exact: /v1/responses}
              - path: {exact: /v1/messages}
              - path: {exact: /v1/embeddings}
              - path: {exact: /v1/models}
            backends:
              - service: {name: llm/replicas, port: 80}
                policies:
                  inferenceRouting:
                    # warmroute's config is the only list of replicas, so dial whichever it names.
                    destinationMode: passthrough
                    endpointPicker: {host: "127.0.0.1:9002"}

# The policy is accepted only on a service, even one that has no workloads.
services:
  - namespace: llm
    name: replicas
    hostname: replicas
    ports: {"80": 80}
    vips: []
