# Generated from src/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  name: appliedgpuquotas.gpupact.internal
spec:
  group: gpupact.internal
  names:
    kind: AppliedGpuQuota
    plural: appliedgpuquotas
    singular: appliedgpuquota
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.limit
      name: Limit
      type: string
    - description: GPUs in use at all sites
      jsonPath: .status.inUse
      name: In-Use
      type: string
    - description: GPUs in use in this namespace
      jsonPath: .status.inUseHere
      name: Used-Here
      type: string
    - jsonPath: .status.queuedHere
      name: Queued-Here
      type: integer
    - jsonPath: .status.enforcement
      name: Enforcement
      type: string
    - jsonPath: .status.team.name
      name: Team
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A GpuQuota that selects this namespace, for those who can read only the
          namespace. The controller writes it.
        properties:
          status:
            description: >-
              Amounts are numbers of GPUs. Where a quota selects hundreds of namespaces, the
              fleet's can be minutes old.
            nullable: true
            properties:
              enforcement:
                default: ""
                description: "What becomes of a pod that does not fit: Deny, Warn or Queue."
                type: string
              inUse:
                default: ""
                description: Held by the quota's pods at all sites.
                type: string
              inUseHere:
                default: ""
                description: Held by the pods of this namespace, in this cluster.
                type: string
              limit:
                default: ""
                description: The most that the quota's pods may hold at once, over all sites.
                type: string
              queuedHere:
                default: 0
                description: The pods of this namespace that wait in the queue.
                format: int64
                type: integer
              team:
                description: The team that this namespace is in. Absent if the quota has no teams.
                nullable: true
                properties:
                  guarantee:
                    default: ""
                    description: Up to this much, its pods go before those of teams that are beyond theirs.
                    type: string
                  inUse:
                    default: ""
                    description: Held by its pods at all sites.
                    type: string
                  name:
                    default: ""
                    description: The team.
                    type: string
                type: object
            type: object
        title: AppliedGpuQuota
        type: object
    served: true
    storage: true
