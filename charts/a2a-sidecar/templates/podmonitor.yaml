{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: a2a-sidecar
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (dict) .Values.podMonitor.labels (include "a2a.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchExpressions: [{key: a2a-sidecar/name, operator: Exists}]
  podMetricsEndpoints:
    - port: a2a-metrics
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_a2a_sidecar_name], targetLabel: agent}
{{- end }}
