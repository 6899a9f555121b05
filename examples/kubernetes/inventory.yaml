apiVersion: v1
kind: ServiceAccount
metadata:
  name: inventory
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: inventory-policy
data:
  config.yaml: |
    inbound:
      allow: [agent://report]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inventory-v1
spec:
  replicas: 2
  selector:
    matchLabels: {app: inventory, version: v1}
  template:
    metadata:
      labels: {app: inventory, version: v1}
      annotations:
        a2a-sidecar/agent: agent://inventory/v1
        a2a-sidecar/app-port: "8080"
        a2a-sidecar/config: inventory-policy
    spec:
      serviceAccountName: inventory
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: inventory
          image: python:3.13-slim
          command: [python3, /run/scripts/inventory.py, "8080", v1]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: scripts, mountPath: /run/scripts}]
      volumes: [{name: scripts, configMap: {name: scripts}}]
