# A create holds one of the API server's seats while it waits for the webhook, and the webhook needs
# a seat to answer it. At a priority level that tenants share, a burst of pods would leave it none.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
{{ include "gpupact.metadata" (list $ "" "gpupact") }}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 20
    lendablePercent: 0
    limitResponse:
      type: Queue
      # As long as the most calls that the webhook takes at once.
      queuing: {queues: 1, handSize: 1, queueLengthLimit: 4096}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
{{ include "gpupact.metadata" (list $ "" "gpupact") }}
spec:
  priorityLevelConfiguration: {name: gpupact}
  # Before Kubernetes' own schemas for service accounts, at 900 and 9000.
  matchingPrecedence: 850
  rules:
    - subjects:
        - {kind: ServiceAccount, serviceAccount: {name: gpupact, namespace: {{ .Release.Namespace }}}}
      # All but the patch of a pod: a gate's removal waits for the webhook, as a create does.
      resourceRules:
        - {apiGroups: ["*"], resources: ["*"], verbs: [get, list, watch, create, update], clusterScope: true, namespaces: ["*"]}
        - {apiGroups: [gpupact.internal], resources: ["*"], verbs: [patch], clusterScope: true, namespaces: ["*"]}
