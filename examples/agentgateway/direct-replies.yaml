# Replies go from the replica to the client without passing through the picker. docs/picker.md says
# what that gains and costs. For agentgateway 1.3 or later.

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
              # `inferenceRouting` always sends replies to the picker, and a plain extProc need not.
              extProc:
                host: 127.0.0.1:9002
                failureMode: failClosed
                processingOptions:
                  requestBodyMode: fullDuplexStreamed
                  responseBodyMode: none
              # A dynamic backend dials the request's host. Keep the default: with no pick, as in
              # shadow mode, it would otherwise dial whatever host the client named.
              transformations:
                request:
                  set:
                    ":authority": 'default(request.headers["x-gateway-destination-endpoint"], "no-pick.invalid")'
            backends:
              - dynamic: {}
                policies:
                  # Otherwise a client's HTTP/2 is passed on, which engines do not speak.
                  http: {version: HTTP/1.1}
