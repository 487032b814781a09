# The controller fills in caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: gpupact}
webhooks:
  - name: quota.gpupact.internal
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: gpupact-webhook, namespace: gpupact-system, path: /validate-pods}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    failurePolicy: Fail
    sideEffects: NoneOnDryRun
    timeoutSeconds: 10
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, gpupact-system]}
        - {key: gpupact.internal/bypass, operator: DoesNotExist}
    # An error here would refuse ordinary pods, so every field that can be absent is guarded.
    # Limits are enough: the API server refuses a GPU request that has none.
    matchConditions:
      - name: asks-for-gpus
        expression: >-
          ((object.spec.containers + object.spec.?initContainers.orValue([])).map(c, c.?resources.?limits.orValue({}))
            + [object.spec.?overhead.orValue({})]).exists(amounts,
            ['nvidia.com/gpu', 'amd.com/gpu', 'gpu.intel.com/i915', 'gpu.intel.com/xe', 'habana.ai/gaudi'].exists(name,
              name in amounts && amounts[name] != '0'))
