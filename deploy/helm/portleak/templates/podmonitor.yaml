{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "portleak.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "portleak.labelsWith" (list . .Values.podMonitor.additionalLabels) | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "portleak.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        # Alerts and dashboards call a node by its `instance`.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
        - action: replace
          replacement: {{ .Values.job | quote }}
          targetLabel: job
{{- end }}
