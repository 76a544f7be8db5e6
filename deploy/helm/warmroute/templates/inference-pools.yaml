{{- if .Values.agent.inferencePools }}
{{- $agent := list . "agent" }}
{{- /* An InferencePool can name only a Service in its own namespace. */}}
{{- $pools := dict }}
{{- range $section := list "providers" "warmroute" }}
{{- range $model := dig $section "models" list $.Values.config }}
{{- range $ref := $model.backend_refs }}
{{- with $ref.discovery }}
{{- if and .inference_pool (eq (.namespace | default $.Release.Namespace | toString) $.Release.Namespace) }}
{{- $_ := set $pools (.inference_pool | toString | replace "." "-") true }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if not $pools }}
{{- fail "agent.inferencePools needs a backend ref with discovery.inference_pool in the release's namespace" }}
{{- end }}
{{- range $pool, $_ := $pools }}
{{- $metadata := include "warmroute.metadata" $agent | fromYaml | merge (dict "name" (printf "picker-for-%s" $pool)) }}
---
# The picker tells from this name which InferencePool a call is for.
apiVersion: v1
kind: Service
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    {{- include "warmroute.selector" $agent | nindent 4 }}
  ports:
    - name: picker
      port: 9002
      targetPort: picker
      {{- include "warmroute.grpcProtocol" $ | nindent 6 }}
{{- end }}
---
# A gateway has no way to send the token to an InferencePool's picker, so this guards that port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmroute.metadata" $agent | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmroute.selector" $agent | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: listen}, {port: admin}, {port: probe}]
    {{- /* An empty list would admit everyone. */}}
    - from: {{ .Values.agent.pickerCallers | default nil | required "set agent.pickerCallers" | toJson }}
      ports: [{port: picker}]
{{- end }}
