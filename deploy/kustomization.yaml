# Apply crds/ first. As it stands this is a fleet of one, named "main"; examples/overlay joins it to others.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - manifests.yaml
