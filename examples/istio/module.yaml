# Copies the module from warmroute's image into the gateway's pods, for with-body.yaml. Name it in
# the Gateway:
#
#   spec:
#     infrastructure:
#       parametersRef: { group: "", kind: ConfigMap, name: warmroute-module }
apiVersion: v1
kind: ConfigMap
metadata:
  name: warmroute-module
  namespace: llm
data:
  deployment: |
    spec:
      template:
        spec:
          volumes:
            - { name: warmroute, emptyDir: {} }
          initContainers:
            - name: warmroute
              image: registry.example.com/warmroute:0.1.0
              command: [cp, /usr/local/share/warmroute/warmroute.wasm, /var/local/warmroute/]
              volumeMounts:
                - { name: warmroute, mountPath: /var/local/warmroute }
          containers:
            - name: istio-proxy
              volumeMounts:
                - { name: warmroute, mountPath: /var/local/warmroute, readOnly: true }
