# Generated from src/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  name: gpuledgers.gpupact.internal
spec:
  group: gpupact.internal
  names:
    kind: GpuLedger
    plural: gpuledgers
    singular: gpuledger
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.format
      name: Format
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: "This site's share of one quota. It is the controller's own and no interface: read the GpuUsage instead."
        properties:
          spec:
            description: The ledger. It is in the spec because backup tools drop a status.
            properties:
              checksum:
                description: Of `state`. A ledger that does not match is treated as lost.
                type: string
              format:
                description: >-
                  The version of the format of `state`. A controller leaves a newer one than it
                  knows untouched.
                format: int32
                maximum: 1000000.0
                minimum: 1.0
                type: integer
              state:
                description: The site's row, its reservations and the quota's charter, as JSON.
                type: string
            required:
            - format
            type: object
        required:
        - spec
        title: GpuLedger
        type: object
    served: true
    storage: true
