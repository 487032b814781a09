# Apply crds/ first. docs/install.md says how to name the site and give it peers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - rbac.yaml
  - deployment.yaml
  - services.yaml
  - network-policy.yaml
  - webhook.yaml
labels:
  - pairs: {app.kubernetes.io/name: gpupact}
