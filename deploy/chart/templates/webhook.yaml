{{- $ns := .Release.Namespace }}
{{- with .Values.webhook -}}
# It has no caBundle, so that applying it again leaves the injected one alone.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "gpupact.metadata" (list "" "gpupact") }}
  annotations:
    # Tells the controller and `doctor` what the condition below lets through. Change both together.
    gpupact.internal/resource-prefixes: {{ join "," .resourcePrefixes | quote }}
    {{- if .certManager }}
    cert-manager.io/inject-ca-from: {{ $ns }}/gpupact-webhook
    {{- end }}
webhooks:
  - name: quota.gpupact.internal
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: gpupact-webhook, namespace: {{ $ns }}, path: /validate-pods, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    failurePolicy: {{ .failurePolicy }}
    sideEffects: NoneOnDryRun
    timeoutSeconds: {{ .timeoutSeconds }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, {{ $ns }}]}
        - {key: gpupact.internal/bypass, operator: DoesNotExist}
    # An error here would refuse ordinary pods, so every field that can be absent is guarded.
    # Limits are enough: the API server refuses a GPU request that has none.
    matchConditions:
      - name: asks-for-gpus
        expression: >-
          ((object.spec.containers + object.spec.?initContainers.orValue([])).map(c, c.?resources.?limits.orValue({}))
          + [object.spec.?overhead.orValue({})]).exists(amounts, amounts.exists(name, amounts[name] != '0' &&
          {{ toJson .resourcePrefixes }}.exists(prefix, name.startsWith(prefix))))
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
