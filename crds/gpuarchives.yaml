# Generated from src/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  name: gpuarchives.gpupact.internal
spec:
  group: gpupact.internal
  names:
    kind: GpuArchive
    plural: gpuarchives
    singular: gpuarchive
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
        description: "A page of what is left of forgotten quotas: their tombstones and bills. It is the controller's own and no interface: run `kubectl gpupact report` instead."
        properties:
          spec:
            description: One page. It is in the spec because backup tools drop a status.
            properties:
              checksum:
                description: >-
                  Of `lines`. A page that does not match is not read, so an edit by hand goes no
                  further.
                type: string
              format:
                description: >-
                  The version of the format of `lines`. A controller leaves a newer one than it
                  knows untouched.
                format: int32
                maximum: 1000000.0
                minimum: 1.0
                type: integer
              lines:
                description: Each is a tombstone, or one epoch's GPU time in one month.
                items:
                  type: string
                type: array
            required:
            - format
            type: object
        required:
        - spec
        title: GpuArchive
        type: object
    served: true
    storage: true
