# Generated from deploy/chart by `make generate`.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpupact-eviction
  labels:
    app.kubernetes.io/name: gpupact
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
metadata:
  name: gpupact-eviction
  labels:
    app.kubernetes.io/name: gpupact
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpupact-eviction}
subjects: [{kind: ServiceAccount, name: gpupact, namespace: gpupact-system}]
