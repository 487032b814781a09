{{- $ns := .Release.Namespace }}
{{- with .Values.webhook -}}
# Neither has a caBundle, so that applying them again leaves the injected one alone.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "gpupact.metadata" (list "" "gpupact") }}
  annotations:
    # These tell the controller and `doctor` what the conditions below let through. Change both together.
    gpupact.internal/resource-prefixes: {{ join "," .resourcePrefixes | quote }}
    gpupact.internal/runtime-classes: {{ join "," .runtimeClasses | quote }}
    gpupact.internal/device-class-prefixes: {{ join "," .deviceClassPrefixes | quote }}
    {{- if .certManager }}
    cert-manager.io/inject-ca-from: {{ $ns }}/gpupact-webhook
    {{- end }}
webhooks:
  - name: quota.gpupact.internal
    {{- include "gpupact.webhook" (list $ "/validate-pods") | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods], scope: Namespaced}
    failurePolicy: {{ .failurePolicy }}
    sideEffects: NoneOnDryRun
    matchConditions:
      - name: is-created-without-a-gate-or-loses-its-last
        expression: >-
          size(object.spec.?schedulingGates.orValue([])) == 0 &&
          (oldObject == null || size(oldObject.spec.?schedulingGates.orValue([])) > 0)
      - name: asks-for-gpus
        expression: >-
          {{- include "gpupact.asksForGpus" . | nindent 10 }}
  {{- if .deviceClassPrefixes }}
  - name: claims.gpupact.internal
    {{- include "gpupact.webhook" (list $ "/validate-claims") | nindent 4 }}
    rules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [resourceclaims], scope: Namespaced}
    failurePolicy: {{ .failurePolicy }}
    sideEffects: NoneOnDryRun
    matchConditions:
      - name: asks-for-gpus
        expression: >-
          object.?spec.?devices.?requests.orValue([]).exists(request,
          ([request.?exactly.orValue({})] + request.?firstAvailable.orValue([])).exists(option,
          {{ toJson .deviceClassPrefixes }}.exists(prefix, option.?deviceClassName.orValue('').startsWith(prefix))))
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "gpupact.metadata" (list "" "gpupact") }}
  {{- if .certManager }}
  annotations:
    cert-manager.io/inject-ca-from: {{ $ns }}/gpupact-webhook
  {{- end }}
webhooks:
  - name: queue.gpupact.internal
    {{- include "gpupact.webhook" (list $ "/mutate-pods") | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    # A pod that gets no gate is judged at once by the webhook above, which is what keeps the cap.
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    sideEffects: None
    matchConditions:
      - name: asks-for-gpus
        expression: >-
          {{- include "gpupact.asksForGpus" . | nindent 10 }}
{{- if .certManager }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "gpupact.metadata" (list $ns "gpupact") }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "gpupact.metadata" (list $ns "gpupact-webhook") }}
spec:
  secretName: gpupact-webhook-tls
  commonName: gpupact webhook
  dnsNames: [gpupact-webhook.{{ $ns }}.svc]
  issuerRef: {name: gpupact}
  # The certificate is its own CA, and the injector is quicker than the kubelet: a renewal refuses
  # GPU pods until the new file is mounted. So it is a rare one.
  duration: 87600h
{{- end }}
{{- with .clientCA }}
---
apiVersion: v1
kind: ConfigMap
{{ include "gpupact.metadata" (list $ns "gpupact-webhook-callers") }}
data:
  ca.crt: {{ quote . }}
{{- end }}
{{- end }}
