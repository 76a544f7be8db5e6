{{- $account := printf "%s-agent" (include "warmroute.name" .) }}
{{- $home := .Release.Namespace }}
{{- /* The rules for each namespace: the Lease at home, and whatever each `discovery` watches. */}}
{{- $rules := dict $home (list
  (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" (list "create"))
  (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" (list "get" "update") "resourceNames" (list $account))
) }}
{{- $read := list "list" "watch" }}
{{- range $section := list "providers" "warmroute" }}
{{- range $model := dig $section "models" list $.Values.config }}
{{- range $ref := $model.backend_refs }}
{{- with $ref.discovery }}
{{- $namespace := .namespace | default $home | toString }}
{{- $own := get $rules $namespace | default list }}
{{- if .service }}
{{- $own = append $own (dict "apiGroups" (list "discovery.k8s.io") "resources" (list "endpointslices") "verbs" $read) }}
{{- else }}
{{- $own = append $own (dict "apiGroups" (list "") "resources" (list "pods") "verbs" $read) }}
{{- end }}
{{- with .inference_pool }}
{{- $own = append $own (dict "apiGroups" (list "inference.networking.k8s.io") "resources" (list "inferencepools") "verbs" $read "resourceNames" (list .)) }}
{{- end }}
{{- $_ := set $rules $namespace (uniq $own) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "warmroute.metadata" (list . "agent") | nindent 2 }}
{{- range $namespace, $own := $rules }}
{{- /* Releases of one name in two namespaces may both watch a third. */}}
{{- $role := ternary $account (printf "%s.%s" $account $home) (eq $namespace $home) }}
{{- $metadata := include "warmroute.metadata" (list $ "agent") | fromYaml | merge (dict "name" $role "namespace" $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- toYaml $own | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ quote $home }}}
{{- end }}
