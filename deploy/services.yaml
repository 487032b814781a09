apiVersion: v1
kind: Service
metadata: {name: gpupact-webhook, namespace: gpupact-system}
spec:
  selector: {app.kubernetes.io/name: gpupact}
  ports: [{name: webhook, port: 443, targetPort: webhook}]
---
# Make this a LoadBalancer or a NodePort at the sites that others dial.
apiVersion: v1
kind: Service
metadata: {name: gpupact-peer, namespace: gpupact-system}
spec:
  selector: {app.kubernetes.io/name: gpupact}
  ports: [{name: peer, port: 7946, targetPort: peer}]
---
apiVersion: v1
kind: Service
metadata: {name: gpupact-metrics, namespace: gpupact-system}
spec:
  selector: {app.kubernetes.io/name: gpupact}
  ports: [{name: metrics, port: 8080, targetPort: metrics}]
