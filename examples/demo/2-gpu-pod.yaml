apiVersion: v1
kind: Pod
metadata: {generateName: train-, namespace: vision}
spec:
  # The demo's clusters have no scheduler to bind a pod, and no kubelet to stop one.
  nodeName: gpu-node
  terminationGracePeriodSeconds: 0
  containers:
    - name: train
      image: trainer
      resources:
        limits: {nvidia.com/gpu: 2}
