{{- define "a2a.caSecret" -}}
{{ .Values.ca.existingSecret | default "a2a-sidecar-ca" }}
{{- end }}

{{/*
The CA as a Secret's data: the one in the cluster, or else a new one. It is kept among the values,
since each template that asks must get the same.
*/}}
{{- define "a2a.ca" -}}
{{- if not (hasKey .Values "madeCa") }}
  {{- $data := (lookup "v1" "Secret" .Release.Namespace (include "a2a.caSecret" .)).data | default dict }}
  {{- if not (or $data .Values.ca.existingSecret) }}
    {{- $ca := genCAWithKey (print "a2a-sidecar CA " (randAlphaNum 8)) 3650 (genPrivateKey "ecdsa") }}
    {{- $data = dict "tls.crt" (b64enc $ca.Cert) "tls.key" (b64enc $ca.Key) }}
  {{- end }}
  {{- $_ := set .Values "madeCa" $data }}
{{- end }}
{{- toYaml .Values.madeCa }}
{{- end }}

{{- define "a2a.bundle" -}}
{{- $own := get (include "a2a.ca" . | fromYaml) "tls.crt" | b64dec }}
{{- $missing := "cannot read tls.crt of the Secret `ca.existingSecret`; create it first, or give its certificate as `ca.bundle`" }}
{{- .Values.ca.bundle | default $own | required $missing }}
{{- end }}

{{/* The config that every sidecar starts from. */}}
{{- define "a2a.mesh" -}}
{{- $registry := printf "https://a2a-sidecar-registry.%s.svc:%v" .Release.Namespace .Values.registry.port }}
{{- $base := dict "identity" (dict "trust_domain" .Values.trustDomain) "discovery" (dict "registry" $registry) }}
{{- mergeOverwrite $base .Values.mesh | toYaml }}
{{- end }}
