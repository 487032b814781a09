# Keeps ordinary pods away from the webhook, where a forged call could hold a team's share.
# docs/security.md says how to fit it to your cluster, and what it leaves open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: gpupact, namespace: gpupact-system}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: gpupact}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: peer}, {port: metrics}]
    - ports: [{port: webhook}]
      from:
        # No selector can name the API server, and blocking it would refuse every GPU pod. So this
        # lets in every address until you replace it with the API server's.
        - ipBlock: {cidr: 0.0.0.0/0}
        - ipBlock: {cidr: "::/0"}
        # Managed control planes call through an agent in kube-system.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
