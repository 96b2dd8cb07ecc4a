{{- if hasPrefix "system-" .Values.priorityClassName -}}
# GKE admits pods of the system's priority classes only in a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "portleak.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "portleak.labels" . | nindent 4 }}
spec:
  hard:
    pods: 1G
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName | quote }}]}
{{- end }}
