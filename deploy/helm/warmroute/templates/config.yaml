{{- $config := deepCopy .Values.config }}
{{- if not (or (dig "providers" "models" nil $config) (dig "warmroute" "import" nil $config)) }}
{{- fail "set config.providers.models, or config.warmroute.import" }}
{{- end }}
{{- range list "token" "token_env" "token_file" }}
{{- if dig "warmroute" "agent" . nil $config }}
{{- fail (printf "set existingTokenSecret in place of config.warmroute.agent.%s" .) }}
{{- end }}
{{- end }}
{{- $config = mergeOverwrite $config (dict "warmroute" (dict "agent" (dict "token_file" "token"))) }}
# The pods have no checksum of this: they apply an edit without a restart.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warmroute.metadata" (list . "config") | nindent 2 }}
data:
  config.yaml: |
    {{- toYaml $config | nindent 4 }}
{{- if not .Values.existingTokenSecret }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (printf "%s-token" (include "warmroute.name" .)) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "warmroute.metadata" (list . "token") | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $installed | quote }}
{{- end }}
