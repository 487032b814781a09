# Takes the webhooks' paths out of the plain manifests, so that the controller's are no drift.
# List it under `components`, once no pod of release 0.1.0 is left.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: ValidatingWebhookConfiguration, name: gpupact}
    patch: |-
      - {op: remove, path: /webhooks/0/clientConfig/service/path}
      - {op: remove, path: /webhooks/1/clientConfig/service/path}
      - {op: remove, path: /webhooks/2/clientConfig/service/path}
      - {op: remove, path: /webhooks/3/clientConfig/service/path}
  - target: {kind: MutatingWebhookConfiguration, name: gpupact}
    patch: |-
      - {op: remove, path: /webhooks/0/clientConfig/service/path}
      - {op: remove, path: /webhooks/1/clientConfig/service/path}
