# The rights and the policy that `--source` needs. List it under `components`, and set GPUPACT_SOURCE.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - manifests.yaml
