{{- if and (not .Values.peers.enabled) (omit .Values.sites .Values.site) }}
{{- fail "`sites` names other sites, so set peers.enabled=true" }}
{{- end }}
{{- if and .Values.sites (not (hasKey .Values.sites .Values.site)) }}
{{- fail (printf "`sites` must list this site, %s, too" .Values.site) }}
{{- end }}
{{- if or .Values.sites .Values.quotas }}
# One list, because Helm would otherwise sort quotas before sites. A quota that is founded on half
# a list of sites counts a majority of too few.
apiVersion: v1
kind: List
items:
  {{- range $name, $spec := .Values.sites }}
  - apiVersion: gpupact.internal/v1alpha1
    kind: GpuSite
    metadata: {name: {{ quote $name }}}
    spec: {{ toJson ($spec | default dict) }}
  {{- end }}
  {{- range $name, $spec := .Values.quotas }}
  - apiVersion: gpupact.internal/v1alpha1
    kind: GpuQuota
    metadata:
      name: {{ quote $name }}
      annotations: {argocd.argoproj.io/sync-wave: "1"}
    spec: {{ toJson $spec }}
  {{- end }}
{{- end }}
