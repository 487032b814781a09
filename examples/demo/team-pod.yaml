apiVersion: v1
kind: Pod
metadata: {generateName: work-}
spec:
  # The demo ends an evicted pod itself, as its clusters have no kubelet.
  terminationGracePeriodSeconds: 600
  containers:
    - name: work
      image: trainer
      resources:
        limits: {nvidia.com/gpu: 2}
