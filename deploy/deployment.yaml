apiVersion: apps/v1
kind: Deployment
metadata: {name: gpupact, namespace: gpupact-system}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: gpupact}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpupact}
    spec:
      serviceAccountName: gpupact
      # Kubernetes would add variables such as GPUPACT_PEER_PORT for the Services.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: gpupact}
      containers:
        - name: gpupact
          image: localhost/gpupact:dev
          args: [run]
          # GPUPACT_SITE, and any other flag, comes from here.
          envFrom:
            - configMapRef: {name: gpupact}
          env:
            - name: GPUPACT_POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: webhook, containerPort: 9443}
            - {name: peer, containerPort: 7946}
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: peer-tls, mountPath: /etc/gpupact/peer, readOnly: true}
      volumes:
        - name: peer-tls
          secret: {secretName: gpupact-peer-tls, optional: true}
