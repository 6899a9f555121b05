# No annotations: the agent takes its container's name, and with no port it only calls.
# The Job completes when its own container exits.
apiVersion: batch/v1
kind: Job
metadata:
  name: report
spec:
  template:
    spec:
      restartPolicy: OnFailure
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: report
          image: python:3.13-slim
          command: [python3, /run/scripts/report.py]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: scripts, mountPath: /run/scripts}]
      volumes: [{name: scripts, configMap: {name: scripts}}]
