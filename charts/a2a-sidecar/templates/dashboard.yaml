{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: a2a-sidecar-dashboard
  namespace: {{ .Values.dashboard.namespace | default .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.dashboard.labels (include "a2a.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  a2a-sidecar.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
