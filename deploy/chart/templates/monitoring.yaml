{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "dataplane.metadata" (dict "root" . "labels" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "dataplane.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - interval: {{ .Values.podMonitor.interval | quote }}
      # The pod declares no port, so the address is put together here.
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: agent}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", targetLabel: __address__, replacement: "${1}:{{ .Values.metrics.port }}"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[${1}]:{{ .Values.metrics.port }}"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        # So that a roll's two pods are one target, and a node's series go on.
        - {action: labeldrop, regex: pod}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "dataplane.metadata" (dict "root" . "labels" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "dataplane.metadata" (dict "root" . "labels" .Values.dashboard.labels) | nindent 2 }}
data:
  dataplane-agent.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
