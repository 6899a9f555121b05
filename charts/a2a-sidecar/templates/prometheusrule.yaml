{{- if .Values.alerts.enabled }}
{{- $group := first (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $rules := list }}
{{- $names := list }}
{{- range $group.rules }}
{{- $names = append $names .alert }}
{{- $changes := get $.Values.alerts.rules .alert | default dict }}
{{- if dig "enabled" true $changes }}
{{- $rules = append $rules (mergeOverwrite . (omit $changes "enabled")) }}
{{- end }}
{{- end }}
{{- range keys .Values.alerts.rules }}
{{- if not (has . $names) }}
{{- fail (printf "alerts.rules.%s is no alert; they are %s" . (join ", " $names)) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: a2a-sidecar
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (dict) .Values.alerts.labels (include "a2a.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  groups:
    - name: {{ $group.name }}
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
