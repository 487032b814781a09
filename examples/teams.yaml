# Inference always gets its GPUs, two research teams share the rest, and no intern's pod runs over
# four hours. Evictions need the chart's `eviction: true`.
apiVersion: gpupact.internal/v1alpha1
kind: GpuQuota
metadata: {name: company}
spec:
  limit: 8
  home: shelf
  namespaceSelector:
    matchLabels: {gpus: company}
  enforcement: Queue
  teams:
    - {name: inference, namespaceSelector: {matchLabels: {team: inference}}, guarantee: 4}
    - {name: nlp, namespaceSelector: {matchLabels: {team: nlp}}, weight: 2}
    - {name: robotics, namespaceSelector: {matchLabels: {team: robotics}}}
  preemption: Guarantee
  startTimeout: 15m
---
# A bound that is for some pods only is a quota of its own.
apiVersion: gpupact.internal/v1alpha1
kind: GpuQuota
metadata: {name: interns}
spec:
  limit: 8
  home: shelf
  namespaceSelector:
    matchLabels: {role: intern}
  enforcement: Queue
  maxRunTime: 4h
