{{- with .Values.prometheusRule }}
{{- if .enabled }}
{{- $settings := . }}
{{- $file := $.Files.Get "files/alerts.yaml" | replace `job="portleak"` (printf "job=%q" $.Values.job) | fromYaml }}
{{- range $group := $file.groups }}
{{- $kept := list }}
{{- range $rule := $group.rules }}
{{- if $rule.alert }}
{{- $_ := mergeOverwrite $rule.labels ($settings.alertLabels | default dict) }}
{{- with $settings.runbookUrl }}
{{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" . (lower $rule.alert)) }}
{{- end }}
{{- end }}
{{- if not (has $rule.alert ($settings.disabled | default list)) }}
{{- $kept = append $kept $rule }}
{{- end }}
{{- end }}
{{- $_ := set $group "rules" $kept }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "portleak.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "portleak.labelsWith" (list $ .additionalLabels) | nindent 4 }}
spec:
  {{- toYaml $file | nindent 2 }}
{{- end }}
{{- end }}
