{{- if .Values.eviction -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpupact.metadata" (list $ "" "gpupact-eviction") }}
rules:
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # To pass over the pods that one protects.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "gpupact.metadata" (list $ "" "gpupact-eviction") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpupact-eviction}
subjects: [{kind: ServiceAccount, name: gpupact, namespace: {{ .Release.Namespace }}}]
{{- end }}
