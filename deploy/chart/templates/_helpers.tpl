{{- define "gpupact.selector" -}}
app.kubernetes.io/name: gpupact
{{- end }}

{{/* Names are fixed: a cluster is one site, and the controller finds its objects by name. */}}
{{- define "gpupact.metadata" -}}
metadata:
  name: {{ index . 1 }}
  {{- with index . 0 }}
  namespace: {{ . }}
  {{- end }}
  labels: {app.kubernetes.io/name: gpupact}
{{- end }}

{{/* What every webhook entry has. Takes the root, and the path. */}}
{{- define "gpupact.webhook" -}}
{{- $root := index . 0 -}}
admissionReviewVersions: [v1]
clientConfig:
  service: {name: gpupact-webhook, namespace: {{ $root.Release.Namespace }}, path: {{ index . 1 }}, port: 443}
timeoutSeconds: {{ $root.Values.webhook.timeoutSeconds }}
{{ include "gpupact.namespaces" $root }}
{{- end }}

{{- define "gpupact.namespaces" -}}
namespaceSelector:
  matchExpressions:
    - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, {{ .Release.Namespace }}]}
    - {key: gpupact.internal/bypass, operator: DoesNotExist}
{{- end }}

{{/*
CEL: whether a pod may hold GPUs. An error here would refuse ordinary pods, so every field that can be
absent is guarded. Only a device class can be requested with no limit, but that is enough to need both.
*/}}
{{- define "gpupact.asksForGpus" -}}
{{- $prefixes := .resourcePrefixes }}
{{- range .deviceClassPrefixes }}
{{- $prefixes = append $prefixes (print "deviceclass.resource.kubernetes.io/" .) }}
{{- end -}}
(object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
[c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({}), object.spec.?overhead.orValue({})].exists(amounts, amounts.exists(name, name.contains('/') && amounts[name] != '0' &&
{{ toJson $prefixes }}.exists(prefix, name.startsWith(prefix)))))
|| ['gpu-fraction', 'gpu-memory'].exists(name, name in object.metadata.?annotations.orValue({}))
{{- with .runtimeClasses }}
|| object.spec.?runtimeClassName.orValue('') in {{ toJson . }}
{{- end }}
{{- end }}

{{/* A policy's matchConstraints is one atomic field, so a default that is left out would show as drift. */}}
{{- define "gpupact.constraints" -}}
matchPolicy: Equivalent
objectSelector: {}
resourceRules:
  - {apiGroups: [{{ index . 0 | quote }}], apiVersions: ["*"], operations: {{ index . 2 }}, resources: [{{ index . 1 }}], scope: "*"}
{{- end }}
