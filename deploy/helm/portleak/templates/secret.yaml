{{- with .Values.webhook.urls -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "portleak.name" $ }}-webhook
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
data:
  urls: {{ join "," . | b64enc | quote }}
{{- end }}
