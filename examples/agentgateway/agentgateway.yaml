# For agentgateway 1.3 or later.

# These two would otherwise bind every interface.
config:
  statsAddr: 127.0.0.1:15020
  readinessAddr: 127.0.0.1:15021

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
              - path: {pathPrefix: /v1/responses}
              - path: {exact: /v1/messages}
              - path: {exact: /v1/embeddings}
              - {path: {pathPrefix: /v1/models}, method: GET}
            policies:
              # Until the reply's headers, so it must exceed the longest reply that is not streamed.
              timeout: {requestTimeout: 600s}
              # One more try, which asks the picker again. A response may run tools, so it gets none.
              retry:
                attempts: 1
                backoff: 50ms
                codes: [429, 503]
                precondition: '!request.path.startsWith("/v1/responses")'
            backends:
              - service: {name: llm/replicas, port: 80}
                policies:
                  # Otherwise a client's HTTP/2 is passed on, which engines do not speak.
                  http: {version: HTTP/1.1}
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
