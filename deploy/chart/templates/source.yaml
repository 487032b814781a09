{{- if .Values.source }}
{{- if not .Values.peers.enabled }}
{{- fail "`source` is for a fleet, so set peers.enabled=true" }}
{{- end -}}
# A follower writes its copies. The source writes its own objects only to take back what a restore has lost.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpupact.metadata" (list $ "" "gpupact-source") }}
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
{{ include "gpupact.metadata" (list $ "" "gpupact-source") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpupact-source}
subjects: [{kind: ServiceAccount, name: gpupact, namespace: {{ .Release.Namespace }}}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "gpupact.metadata" (list $ "" "gpupact-copies") }}
spec:
  matchConstraints:
    namespaceSelector: {}
    {{- include "gpupact.constraints" (list "gpupact.internal" "gpuquotas, gpusites" "[UPDATE, DELETE]") | nindent 4 }}
  matchConditions:
    - name: is-not-the-controller
      expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:gpupact'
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
{{ include "gpupact.binding" (list $ "gpupact-copies" "Deny") }}
{{- end }}
