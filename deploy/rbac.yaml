apiVersion: v1
kind: ServiceAccount
metadata: {name: gpupact, namespace: gpupact-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpupact}
rules:
  - apiGroups: [""]
    resources: [pods, namespaces]
    verbs: [get, list, watch]
  - apiGroups: [gpupact.internal]
    resources: [gpuquotas, gpusites]
    verbs: [list, watch]
  - apiGroups: [gpupact.internal]
    resources: [gpuquotas/status, gpusites/status]
    verbs: [patch]
  - apiGroups: [gpupact.internal]
    resources: [gpuledgers]
    verbs: [get, list, watch, create, update]
  - apiGroups: [gpupact.internal]
    resources: [gpuusages]
    verbs: [get, list, watch, create]
  - apiGroups: [gpupact.internal]
    resources: [gpuusages/status]
    verbs: [update]
  # To put the webhook's CA into its own configuration.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [gpupact]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpupact}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpupact}
subjects: [{kind: ServiceAccount, name: gpupact, namespace: gpupact-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpupact, namespace: gpupact-system}
rules:
  # RBAC cannot restrict a create by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpupact-accountant]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [gpupact-webhook-ca]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpupact, namespace: gpupact-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpupact}
subjects: [{kind: ServiceAccount, name: gpupact, namespace: gpupact-system}]
---
# Events about cluster-scoped objects are kept in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpupact-events, namespace: default}
rules:
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpupact-events, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpupact-events}
subjects: [{kind: ServiceAccount, name: gpupact, namespace: gpupact-system}]
