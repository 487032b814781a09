# Generated from deploy/chart by `make generate`.
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gpupact
  labels: {app.kubernetes.io/name: gpupact}
description: No GPU pod is created while gpupact is down, so it is scheduled first and evicted last.
value: 1000000000
preemptionPolicy: Never
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpupact
  namespace: gpupact-system
  labels: {app.kubernetes.io/name: gpupact}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: gpupact}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpupact
  namespace: gpupact-system
  labels: {app.kubernetes.io/name: gpupact}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpupact
  labels: {app.kubernetes.io/name: gpupact}
rules:
  - apiGroups: [""]
    resources: [pods, namespaces]
    verbs: [get, list, watch]
  - apiGroups: [gpupact.internal]
    resources: [gpuquotas, gpusites]
    verbs: [list, watch]
  - apiGroups: [gpupact.internal]
    resources: [gpuquotas/status, gpusites/status]
    verbs: [patch]
  - apiGroups: [gpupact.internal]
    resources: [gpuledgers]
    verbs: [get, list, watch, create, update]
  - apiGroups: [gpupact.internal]
    resources: [gpuusages]
    verbs: [get, list, watch, create]
  - apiGroups: [gpupact.internal]
    resources: [gpuusages/status]
    verbs: [update]
  # To read what the webhook is sent, and to put its own CA there.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [gpupact]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpupact
  labels: {app.kubernetes.io/name: gpupact}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpupact}
subjects: [{kind: ServiceAccount, name: gpupact, namespace: gpupact-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpupact
  namespace: gpupact-system
  labels: {app.kubernetes.io/name: gpupact}
rules:
  # RBAC cannot restrict a create by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpupact-accountant]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [gpupact-webhook-ca]
    verbs: [get]
---
# Events about cluster-scoped objects are kept in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpupact-events
  namespace: default
  labels: {app.kubernetes.io/name: gpupact}
rules:
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpupact
  namespace: gpupact-system
  labels: {app.kubernetes.io/name: gpupact}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpupact}
subjects: [{kind: ServiceAccount, name: gpupact, namespace: gpupact-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpupact-events
  namespace: default
  labels: {app.kubernetes.io/name: gpupact}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpupact-events}
subjects: [{kind: ServiceAccount, name: gpupact, namespace: gpupact-system}]
---
apiVersion: v1
kind: Service
metadata:
  name: gpupact-webhook
  namespace: gpupact-system
  labels: {app.kubernetes.io/name: gpupact}
spec:
  selector: {app.kubernetes.io/name: gpupact}
  ports: [{name: webhook, port: 443, targetPort: webhook}]
---
apiVersion: v1
kind: Service
metadata:
  name: gpupact-metrics
  namespace: gpupact-system
  labels: {app.kubernetes.io/name: gpupact}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: gpupact}
  ports: [{name: metrics, port: 8080, targetPort: metrics}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpupact
  namespace: gpupact-system
  labels: {app.kubernetes.io/name: gpupact}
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
      priorityClassName: gpupact
      # Kubernetes would add GPUPACT_* variables of its own for the Services.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      # Apart where there is room, and together on a cluster of one node.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: gpupact}
      containers:
        - name: gpupact
          image: "localhost/gpupact:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [run]
          env:
            - {name: GPUPACT_SITE, value: "main"}
            - {name: GPUPACT_POD_IP, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: status.podIP}}}
            - {name: GPUPACT_BORROW_TIMEOUT, value: 2s}
            - {name: GPUPACT_RESERVATION_TTL, value: 45s}
            - {name: GPUPACT_CHECKPOINT_INTERVAL, value: 30s}
          ports:
            - {name: webhook, containerPort: 9443}
            - {name: peer, containerPort: 7946}
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources: {"requests":{"cpu":"50m","memory":"64Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: peer, mountPath: /etc/gpupact/peer, readOnly: true}
      volumes:
        - {name: peer, secret: {secretName: gpupact-peer-tls, optional: true}}
---
# It has no caBundle, so that applying it again leaves the injected one alone.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: gpupact
  labels: {app.kubernetes.io/name: gpupact}
  annotations:
    # Tells the controller and `doctor` what the condition below lets through. Change both together.
    gpupact.internal/resource-prefixes: "nvidia.com/gpu,amd.com/gpu,gpu.intel.com/i915,gpu.intel.com/xe,habana.ai/gaudi"
webhooks:
  - name: quota.gpupact.internal
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: gpupact-webhook, namespace: gpupact-system, path: /validate-pods, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    failurePolicy: Fail
    sideEffects: NoneOnDryRun
    timeoutSeconds: 10
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, gpupact-system]}
        - {key: gpupact.internal/bypass, operator: DoesNotExist}
    # An error here would refuse ordinary pods, so every field that can be absent is guarded.
    # Limits are enough: the API server refuses a GPU request that has none.
    matchConditions:
      - name: asks-for-gpus
        expression: >-
          ((object.spec.containers + object.spec.?initContainers.orValue([])).map(c, c.?resources.?limits.orValue({}))
          + [object.spec.?overhead.orValue({})]).exists(amounts, amounts.exists(name, amounts[name] != '0' &&
          ["nvidia.com/gpu","amd.com/gpu","gpu.intel.com/i915","gpu.intel.com/xe","habana.ai/gaudi"].exists(prefix, name.startsWith(prefix))))
---
# Rules over several fields. Before Kubernetes 1.34, CEL on quantities makes a CRD too costly to install.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpupact-quotas
  labels: {app.kubernetes.io/name: gpupact}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [gpupact.internal], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [gpuquotas]}
  # In thousandths, as integers: in floats, 3 x 100m is above 300m.
  variables:
    - name: limit
      expression: int(quantity(string(object.spec.limit)).asApproximateFloat() * 1000.0 + 0.5)
    - name: sites
      expression: object.spec.?sites.orValue([])
    - name: mins
      expression: variables.sites.filter(s, has(s.min)).map(s, int(quantity(string(s.min)).asApproximateFloat() * 1000.0 + 0.5)).sum()
    - name: minAboveMax
      expression: >-
        variables.sites.filter(s, has(s.min) && has(s.max) &&
        quantity(string(s.min)).isGreaterThan(quantity(string(s.max)))).map(s, string(s.name))
    - name: restingShareAboveMax
      expression: >-
        variables.sites.filter(s, has(s.restingShare) && has(s.max) &&
        quantity(string(s.restingShare)).isGreaterThan(quantity(string(s.max)))).map(s, string(s.name))
    - name: oddResources
      expression: >-
        object.spec.?resources.orValue({}).filter(name, !name.matches('^[a-z0-9.-]+/[A-Za-z0-9._-]+$')).map(name, string(name))
  validations:
    - expression: variables.limit <= 1000000000
      message: "spec.limit: the most is 1000000. For a quota that only counts, set enforcement to Warn"
    - expression: variables.mins <= variables.limit
      message: "spec.sites: the sites' min add up to more than spec.limit. Lower a min, or raise the limit"
    - expression: size(variables.minAboveMax) == 0
      messageExpression: >-
        'spec.sites: the min of ' + variables.minAboveMax[0] + ' is above its max. Lower the one, or raise the other'
    - expression: size(variables.restingShareAboveMax) == 0
      messageExpression: >-
        'spec.sites: the restingShare of ' + variables.restingShareAboveMax[0] + ' is above its max. Lower the one, or raise the other'
    - expression: size(variables.oddResources) == 0
      messageExpression: >-
        'spec.resources: ' + variables.oddResources[0] + ' is no extended resource. Write it as pods do, such as nvidia.com/gpu'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpupact-sites
  labels: {app.kubernetes.io/name: gpupact}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [gpupact.internal], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [gpusites]}
  validations:
    - expression: >-
        object.spec.?addresses.orValue([]).map(a, int(a.substring(a.lastIndexOf(':') + 1))).all(port, port >= 1 && port <= 65535)
      message: "spec.addresses: a port is from 1 to 65535, as in desk.example.com:7946"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpupact-warnings
  labels: {app.kubernetes.io/name: gpupact}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [gpupact.internal], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [gpuquotas]}
  validations:
    - expression: >-
        oldObject == null || oldObject.?status.?site.orValue(object.spec.home) == object.spec.home ||
        quantity(string(object.spec.limit)).compareTo(quantity(string(oldObject.spec.limit))) == 0
      messageExpression: >-
        'spec.limit: only the copy at the home, ' + object.spec.home + ', counts. Change it there too'
    - expression: >-
        object.spec.?sites.orValue([]).filter(s, has(s.restingShare)).map(s, int(quantity(string(s.restingShare)).asApproximateFloat() * 1000.0 + 0.5)).sum()
        <= int(quantity(string(object.spec.limit)).asApproximateFloat() * 1000.0 + 0.5)
      message: "spec.sites: the resting shares add up to more than spec.limit, so each site will get less"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpupact-quotas
  labels: {app.kubernetes.io/name: gpupact}
spec:
  policyName: gpupact-quotas
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpupact-sites
  labels: {app.kubernetes.io/name: gpupact}
spec:
  policyName: gpupact-sites
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpupact-warnings
  labels: {app.kubernetes.io/name: gpupact}
spec:
  policyName: gpupact-warnings
  validationActions: [Warn]
