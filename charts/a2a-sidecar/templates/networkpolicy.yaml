{{- range .Values.networkPolicy.namespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "a2a.metadata" (list $ "a2a-sidecar" .) | nindent 2 }}
spec:
  podSelector:
    matchExpressions: [{key: a2a-sidecar/name, operator: Exists}]
  policyTypes: [Ingress]
  ingress:
    # By number, as not every network plugin knows the port names of init containers.
    - ports:
        {{- range $.Values.networkPolicy.ports }}
        - port: {{ . }}
        {{- end }}
{{- end }}
