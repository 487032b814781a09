{{- define "gpupact.selector" -}}
app.kubernetes.io/name: gpupact
{{- end }}

{{/* Names are fixed: a cluster is one site, and the controller finds its objects by name. */}}
{{- define "gpupact.metadata" -}}
metadata:
  name: {{ index . 1 }}
  {{- with index . 0 }}
  namespace: {{ . }}
  {{- end }}
  labels: {app.kubernetes.io/name: gpupact}
{{- end }}
