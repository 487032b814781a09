# The rights that `--eviction` needs. List it under `components`, and set GPUPACT_EVICTION to true.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - manifests.yaml
