{{- /* A hook, and only where it is missing: Helm then never puts it back over what `site rotate` wrote. */}}
{{- with .Values.peers.certificate }}
{{- if or $.Release.IsInstall (not (lookup "v1" "Secret" $.Release.Namespace "gpupact-peer-tls")) }}
apiVersion: v1
kind: Secret
{{ include "gpupact.metadata" (list $ $.Release.Namespace "gpupact-peer-tls" (dict "annotations" (dict "helm.sh/hook" "pre-install,pre-upgrade"))) }}
type: kubernetes.io/tls
data:
  ca.crt: {{ b64enc .ca }}
  tls.crt: {{ b64enc .crt }}
  tls.key: {{ b64enc .key }}
{{- end }}
{{- end }}
