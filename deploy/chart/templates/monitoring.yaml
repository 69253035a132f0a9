{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor }}
---
# The pods of every component and of the agent have a port named `health`.
apiVersion: v1
kind: Service
{{ include "palisade.metadata" (list "palisade-metrics" "monitoring" $) }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: palisade
  ports:
    - {name: health, port: 9782, targetPort: health}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "palisade.clusterMetadata" (list "palisade" "monitoring") }}
    {{- with $monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  namespace: {{ quote .Release.Namespace }}
spec:
  selector:
    matchLabels:
      {{- include "palisade.labels" "monitoring" | nindent 6 }}
  endpoints:
    - port: health
      # Keeps the `namespace` label of the audit metrics, which is a GitRepoConfig's namespace.
      honorLabels: true
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: job
          replacement: palisade-$1
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
{{- end }}
{{- if $monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "palisade.clusterMetadata" (list "palisade" "monitoring") }}
    {{- with $monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  namespace: {{ quote .Release.Namespace }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
{{ include "palisade.clusterMetadata" (list "palisade-dashboard" "monitoring") }}
    grafana_dashboard: "1"
  namespace: {{ quote .Release.Namespace }}
data:
  palisade.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
