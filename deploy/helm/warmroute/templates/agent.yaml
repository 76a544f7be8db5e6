{{- $agent := list . "agent" }}
{{- $scheme := include "warmroute.scheme" $agent }}
{{- /* Each listener's port, by the name of its flag. */}}
{{- $ports := dict "listen" 9700 "admin" 9701 }}
{{- $picker := or .Values.agent.picker .Values.agent.inferencePools }}
{{- if $picker }}{{ $_ := set $ports "picker" 9002 }}{{ end }}
{{- if .Values.agent.probe }}{{ $_ := set $ports "probe" 9004 }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmroute.metadata" $agent | nindent 2 }}
spec:
  replicas: 2
  # Only the leader is ready, so a rollout that waited for new pods would never end.
  strategy:
    rollingUpdate: {maxUnavailable: 100%, maxSurge: 100%}
  progressDeadlineSeconds: 2147483647
  selector:
    matchLabels:
      {{- include "warmroute.selector" $agent | nindent 6 }}
  template:
    metadata:
      annotations: {{ toJson .Values.agent.podAnnotations }}
      labels:
        {{- include "warmroute.selector" $agent | nindent 8 }}
    spec:
      serviceAccountName: {{ include "warmroute.name" . }}-agent
      {{- if $picker }}
      terminationGracePeriodSeconds: {{ add .Values.agent.drainSeconds 15 }}
      {{- end }}
      {{- include "warmroute.pod" $agent | nindent 6 }}
      containers:
        - name: agent
          args:
            - agent
            - --config=/etc/warmroute/config.yaml
            - --lease={{ include "warmroute.name" . }}-agent
            {{- range $flag, $port := $ports }}
            - --{{ $flag }}={{ $.Values.bindAddress }}:{{ $port }}
            {{- end }}
            {{- if $picker }}
            - --picker-drain-timeout={{ .Values.agent.drainSeconds }}s
            {{- end }}
            {{- if .Values.agent.inferencePools }}
            - --allow-unauthenticated=picker
            {{- end }}
            {{- range .Values.agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            {{- range $flag, $port := $ports }}
            - {name: {{ $flag }}, containerPort: {{ $port }}}
            {{- end }}
          livenessProbe:
            httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          # Quick, since it moves the Service to a new leader.
          readinessProbe:
            httpGet: {path: /readyz, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 1
            timeoutSeconds: 2
            failureThreshold: 2
          {{- include "warmroute.container" $agent | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warmroute.metadata" $agent | nindent 2 }}
spec:
  selector:
    {{- include "warmroute.selector" $agent | nindent 4 }}
  ports:
    {{- range $flag, $port := $ports }}
    - name: {{ $flag }}
      port: {{ $port }}
      targetPort: {{ $flag }}
      {{- if has $flag (list "listen" "picker") }}
      {{- include "warmroute.grpcProtocol" $ | nindent 6 }}
      {{- end }}
    {{- end }}
