{{- $webhook := .Values.webhook }}
{{- if and $webhook.clientNames (not $webhook.clientCA) }}
{{- fail "webhook.clientNames needs webhook.clientCA" }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
{{ include "gpupact.metadata" (list .Release.Namespace "gpupact") }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: { {{- include "gpupact.selector" . -}} }
  template:
    metadata:
      labels: { {{- include "gpupact.selector" . -}} }
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: gpupact
      priorityClassName: {{ .Values.priorityClassName | default "gpupact" }}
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
            matchLabels: { {{- include "gpupact.selector" . -}} }
      {{- range $field, $value := pick .Values "nodeSelector" "tolerations" "hostAliases" }}
      {{- with $value }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: gpupact
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          env:
            - {name: GPUPACT_SITE, value: {{ required "set the value `site` to this site's name, as in --set site=shelf" .Values.site | quote }}}
            - {name: GPUPACT_POD_IP, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: status.podIP}}}
            - {name: GPUPACT_BORROW_TIMEOUT, value: {{ .Values.borrowTimeout }}}
            - {name: GPUPACT_RESERVATION_TTL, value: {{ .Values.reservationTTL }}}
            - {name: GPUPACT_CHECKPOINT_INTERVAL, value: {{ .Values.checkpointInterval }}}
            {{- if .Values.peers.enabled }}
            - {name: GPUPACT_PEER_TLS_DIR, value: /etc/gpupact/peer}
            {{- end }}
            {{- if $webhook.certManager }}
            - {name: GPUPACT_WEBHOOK_TLS_DIR, value: /etc/gpupact/webhook}
            {{- end }}
            {{- if $webhook.clientCA }}
            - {name: GPUPACT_WEBHOOK_CLIENT_CA, value: /etc/gpupact/callers/ca.crt}
            {{- end }}
            {{- with $webhook.clientNames }}
            - {name: GPUPACT_WEBHOOK_CLIENT_NAME, value: {{ join "," . | quote }}}
            {{- end }}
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
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: peer, mountPath: /etc/gpupact/peer, readOnly: true}
            {{- if $webhook.certManager }}
            - {name: webhook, mountPath: /etc/gpupact/webhook, readOnly: true}
            {{- end }}
            {{- if $webhook.clientCA }}
            - {name: callers, mountPath: /etc/gpupact/callers, readOnly: true}
            {{- end }}
      volumes:
        - {name: peer, secret: {secretName: gpupact-peer-tls, optional: {{ not .Values.peers.enabled }}}}
        {{- if $webhook.certManager }}
        - {name: webhook, secret: {secretName: gpupact-webhook-tls}}
        {{- end }}
        {{- if $webhook.clientCA }}
        - {name: callers, configMap: {name: gpupact-webhook-callers}}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "gpupact.metadata" (list .Release.Namespace "gpupact") }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { {{- include "gpupact.selector" . -}} }
{{- if not .Values.priorityClassName }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
{{ include "gpupact.metadata" (list "" "gpupact") }}
description: No GPU pod is created while gpupact is down, so it is scheduled first and evicted last.
value: 1000000000
preemptionPolicy: Never
{{- end }}
