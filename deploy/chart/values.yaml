# This site's name. Required.
site: ""

image:
  # Build it with `make image`, and push it to your own registry.
  repository: localhost/gpupact
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

peers:
  # Gossip with other sites, with the Secret that `kubectl gpupact site add` makes. If false, the
  # site is a fleet of one.
  enabled: false
  service:
    # LoadBalancer or NodePort at a site that others dial; ClusterIP behind your own TCP proxy; else none.
    type: none
    port: 7946
    nodePort: null
    annotations: {}

# GpuSite specs by name, the same at every site. They are applied before the quotas.
sites: {}
#  shelf: {addresses: [shelf.example.com:7946]}
#  desk: {}

# GpuQuota specs by name, the same at every site.
quotas: {}
#  vision:
#    limit: 6
#    home: shelf
#    namespaceSelector: {matchLabels: {team: vision}}

webhook:
  # A pod reaches the webhook only if it asks for a resource whose name begins with one of these.
  resourcePrefixes:
    - nvidia.com/gpu
    - amd.com/gpu
    - gpu.intel.com/i915
    - gpu.intel.com/xe
    - habana.ai/gaudi
    - nvidia.com/mig-
    - amd.com/spx_
    - amd.com/dpx_
    - amd.com/tpx_
    - amd.com/qpx_
    - amd.com/cpx_
    - volcano.sh/vgpu-number
  # Or has one of these runtime classes, or KAI's gpu-fraction or gpu-memory annotation.
  runtimeClasses: [nvidia]
  # A ResourceClaim reaches it only if it names a device class that begins with one of these.
  deviceClassPrefixes: [gpu., mig.nvidia.com, vfio.gpu.nvidia.com]
  # Ignore lets GPU pods in while no replica answers, and so gives up the cap.
  failurePolicy: Fail
  timeoutSeconds: 10
  # Have cert-manager make and inject the webhook's certificate, in place of the controller.
  certManager: false
  # The CA, in PEM, of the API server's client certificate, and the names to accept. See docs/security.md.
  clientCA: ""
  clientNames: []

# Groups that may run `kubectl gpupact status`, `explain` and `report`, such as system:authenticated.
# They are bound to the ClusterRole gpupact-view, which shows every quota's figures.
viewers: []

networkPolicy:
  # Where the API server's calls come from. If any is given, other pods are kept from the webhook.
  apiServerCIDRs: []

# As the flags of the same names.
borrowTimeout: 2s
reservationTTL: 45s
checkpointInterval: 30s

replicas: 2
# Default: a class of the chart's own, which is high and preempts nothing.
priorityClassName: ""
resources:
  requests: {cpu: 50m, memory: 64Mi}
nodeSelector: {}
tolerations: []
# For peers' host names that the cluster's DNS does not know.
hostAliases: []
podAnnotations: {}
