{{- $ns := .Release.Namespace }}
{{- with .Values.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "gpupact.metadata" (list $ $ns "gpupact" (dict "labels" .labels)) }}
spec:
  selector:
    matchLabels: { {{- include "gpupact.selector" . -}} }
  endpoints: [{port: metrics{{ with .interval }}, interval: {{ . }}{{ end }}}]
{{- end }}
{{- end }}
{{- with .Values.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "gpupact.metadata" (list $ $ns "gpupact" (dict "labels" .labels)) }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- end }}
