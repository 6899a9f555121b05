# While v1 is up, v2 gets calls for agent://inventory only once a split gives it a share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inventory-v2
spec:
  replicas: 1
  selector:
    matchLabels: {app: inventory, version: v2}
  template:
    metadata:
      labels: {app: inventory, version: v2}
      annotations:
        a2a-sidecar/agent: agent://inventory/v2
        a2a-sidecar/app-port: "8080"
        a2a-sidecar/config: inventory-policy
    spec:
      serviceAccountName: inventory
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: inventory
          image: python:3.13-slim
          command: [python3, /run/scripts/inventory.py, "8080", v2]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: scripts, mountPath: /run/scripts}]
      volumes: [{name: scripts, configMap: {name: scripts}}]
