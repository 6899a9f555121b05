{{- range .Values.liveNamespaces }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "a2a.metadata" (list $ "a2a-sidecar-mesh" .) | nindent 2 }}
data:
  ca.crt: {{ include "a2a.bundle" $ | toJson }}
  mesh.yaml: | {{- include "a2a.mesh" $ | nindent 4 }}
{{- end }}
