apiVersion: v1
kind: Namespace
metadata:
  name: gpupact-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
