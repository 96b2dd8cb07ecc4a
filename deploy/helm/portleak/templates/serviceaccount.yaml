{{- if .Values.serviceAccount.create -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "portleak.account" . }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
automountServiceAccountToken: false
{{- /* The pods of the first release pulled their image as the namespace's default account. */}}
{{- with (lookup "v1" "ServiceAccount" .Release.Namespace "default" | default dict).imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
