# Six GPUs, over all sites, for the namespaces with the label team=vision.
apiVersion: gpupact.internal/v1alpha1
kind: GpuQuota
metadata: {name: vision}
spec:
  limit: 6
  home: desk
  namespaceSelector: {matchLabels: {team: vision}}
