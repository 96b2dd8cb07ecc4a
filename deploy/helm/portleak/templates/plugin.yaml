{{- with .Values.plugin }}
{{- if .enabled }}
{{- $secret := include "portleak.readKeySecret" $ }}
{{- /* Without a cluster, as under Argo CD, each rendering would draw another key. The plugin then makes it. */}}
{{- if and (not .existingSecret) (lookup "v1" "Secret" $.Release.Namespace "") }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
data:
  key: {{ ((lookup "v1" "Secret" $.Release.Namespace $secret | default dict).data | default dict).key | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
---
# A reader's one way to the agents. The right to pods/proxy would open every port of every node.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "portleak.name" $ }}-reader
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "portleak.selector" $ | nindent 4 }}
  ports:
    - {name: metrics, port: {{ $.Values.agent.port }}, targetPort: metrics}
---
# All that `kubectl portleak` needs, but for `reclaim --yes`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "portleak.name" $ }}-reader
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["{{ include "portleak.name" $ }}-reader:metrics"], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $secret | quote }}], verbs: [get]}
{{- if .readers }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "portleak.name" $ }}-reader
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "portleak.name" $ }}-reader
subjects:
  {{- toYaml .readers | nindent 2 }}
---
# So that a node without an agent can be listed as blind.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "portleak.clusterName" $ }}-reader
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "portleak.clusterName" $ }}-reader
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "portleak.clusterName" $ }}-reader
subjects:
  {{- toYaml .readers | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
