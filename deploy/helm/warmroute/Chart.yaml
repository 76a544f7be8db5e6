apiVersion: v2
name: warmroute
description: Cache- and load-aware LLM replica routing inside stock Envoy
type: application
version: 0.1.0
appVersion: 0.1.0
# The gateway's preStop hook is a sleep action.
kubeVersion: ">=1.30.0-0"
