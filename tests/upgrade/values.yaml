# Every value of the last release's chart, each set to something other than its default.
site: shelf
image: {repository: example.com/gpupact, tag: pinned, pullPolicy: Always, pullSecrets: [registry]}
peers:
  enabled: true
  service: {type: NodePort, port: 7000, nodePort: 30946, annotations: {example.com/internal: "true"}}
sites:
  shelf: {addresses: ["shelf.example.com:7946"]}
  desk: {}
quotas:
  vision:
    limit: 6
    home: shelf
    enforcement: Queue
    namespaceSelector: {matchLabels: {team: vision}}
    sites: [{name: desk, min: 1, max: "4", restingShare: 1500m}]
webhook:
  resourcePrefixes: [nvidia.com/gpu, example.com/npu]
  runtimeClasses: [jetson]
  deviceClassPrefixes: [npu.example.com]
  failurePolicy: Ignore
  timeoutSeconds: 7
  certManager: true
  clientCA: |
    -----BEGIN CERTIFICATE-----
    AAAA
    -----END CERTIFICATE-----
  clientNames: [kube-apiserver, front-proxy]
viewers: ["system:authenticated"]
networkPolicy: {apiServerCIDRs: [192.0.2.0/24]}
borrowTimeout: 3s
reservationTTL: 50s
checkpointInterval: 20s
replicas: 3
priorityClassName: system-cluster-critical
resources:
  requests: {cpu: 75m, memory: 96Mi}
nodeSelector: {pool: system}
tolerations: [{key: dedicated, operator: Exists}]
hostAliases: [{ip: 192.0.2.7, hostnames: [desk.example.com]}]
podAnnotations: {example.com/scrape: "true"}
