# A web server with a sidecar, as a ReplicaSet would create it. The pod is never scheduled.
apiVersion: v1
kind: Pod
metadata:
  generateName: checkout-7d9c6b5f84-
  labels:
    app.kubernetes.io/name: checkout
    app.kubernetes.io/version: 4.18.2
    pod-template-hash: 7d9c6b5f84
    team: payments
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9090"
spec:
  schedulerName: none
  securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: app
      image: registry.example.com/payments/checkout:4.18.2
      args: [--listen=:8080, --config=/etc/checkout/config.yaml]
      ports: [{name: http, containerPort: 8080}, {name: metrics, containerPort: 9090}]
      env:
        - {name: LOG_LEVEL, value: info}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: DATABASE_URL, valueFrom: {secretKeyRef: {name: checkout, key: database}}}
      resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {memory: 256Mi}}
      readinessProbe: {httpGet: {path: /ready, port: http}}
      livenessProbe: {httpGet: {path: /live, port: http}}
      securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      volumeMounts: [{name: config, mountPath: /etc/checkout}]
    - name: proxy
      image: registry.example.com/platform/proxy:1.31.0
      ports: [{name: proxy, containerPort: 15001}]
      resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 64Mi}}
      securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
  volumes:
    - {name: config, configMap: {name: checkout}}
