# Generated from deploy/chart by `make generate`.
---
# A follower writes its copies. The source writes its own objects only to take back what a restore has lost.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpupact-source
  labels:
    app.kubernetes.io/name: gpupact
rules:
  - apiGroups: [gpupact.internal]
    resources: [gpuquotas, gpusites]
    verbs: [create, patch, delete]
  - apiGroups: [gpupact.internal]
    resources: [gpumanifests]
    verbs: [get, create, update]
  - apiGroups: [gpupact.internal]
    resources: [gpumanifests/status]
    verbs: [patch]
  # To tell the deletion of a CRD from that of its objects.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [gpuquotas.gpupact.internal, gpusites.gpupact.internal]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpupact-source
  labels:
    app.kubernetes.io/name: gpupact
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpupact-source}
subjects: [{kind: ServiceAccount, name: gpupact, namespace: gpupact-system}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpupact-copies
  labels:
    app.kubernetes.io/name: gpupact
spec:
  matchConstraints:
    namespaceSelector: {}
    matchPolicy: Equivalent
    objectSelector: {}
    resourceRules:
      - {apiGroups: ["gpupact.internal"], apiVersions: ["*"], operations: [UPDATE, DELETE], resources: [gpuquotas, gpusites], scope: "*"}
  matchConditions:
    - name: is-not-the-controller
      expression: request.userInfo.username != 'system:serviceaccount:gpupact-system:gpupact'
  variables:
    - name: source
      expression: oldObject.metadata.?labels[?'gpupact.internal/source'].orValue('')
  validations:
    - expression: >-
        variables.source == '' || request.operation == 'UPDATE' && object.spec == oldObject.spec &&
        object.metadata.?labels[?'gpupact.internal/source'].orValue('') == variables.source
      reason: Forbidden
      messageExpression: >-
        'it is a copy from the fleet\'s source, ' + variables.source + '. Change or delete it there'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpupact-copies
  labels:
    app.kubernetes.io/name: gpupact
spec:
  policyName: gpupact-copies
  validationActions: [Deny]
