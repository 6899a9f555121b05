{{- if not .Values.ca.existingSecret }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "a2a.metadata" (list . "a2a-sidecar-ca") | nindent 2 }}
  annotations:
    # Running pods trust it, so it outlives the release.
    helm.sh/resource-policy: keep
type: kubernetes.io/tls
data: {{- include "a2a.ca" . | nindent 2 }}
{{- end }}
