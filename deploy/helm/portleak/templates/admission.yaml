{{- $volumes := "[hostPath, secret, configMap, projected, downwardAPI, emptyDir]" }}
{{- if .Values.podSecurityPolicy.enabled }}
{{- if include "portleak.since" (list . "1.25") }}
{{- fail "Kubernetes has had no PodSecurityPolicy since 1.25: turn podSecurityPolicy.enabled off" }}
{{- end }}
---
apiVersion: policy/v1beta1
kind: PodSecurityPolicy
metadata:
  name: {{ include "portleak.clusterName" $ }}
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
  annotations:
    seccomp.security.alpha.kubernetes.io/allowedProfileNames: "*"
spec:
  privileged: false
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  hostNetwork: true
  hostPID: true
  hostPorts: [{min: {{ .Values.agent.port }}, max: {{ .Values.agent.port }}}]
  allowedCapabilities: {{ include "portleak.capabilities" . }}
  volumes: {{ $volumes }}
  allowedHostPaths:
    {{- range list .Values.agent.stateDir .Values.history.dir }}
    - pathPrefix: {{ . | quote }}
    {{- end }}
    {{- range .Values.extraVolumes }}
    {{- with .hostPath }}
    - pathPrefix: {{ .path | quote }}
    {{- end }}
    {{- end }}
  runAsUser: {rule: RunAsAny}
  seLinux: {rule: RunAsAny}
  supplementalGroups: {rule: RunAsAny}
  fsGroup: {rule: RunAsAny}
{{- end }}
{{- if .Values.securityContextConstraints.enabled }}
---
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: {{ include "portleak.clusterName" $ }}
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
allowPrivilegedContainer: false
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
allowHostNetwork: true
allowHostPorts: true
allowHostPID: true
allowHostIPC: false
allowHostDirVolumePlugin: true
allowedCapabilities: {{ include "portleak.capabilities" . }}
volumes: {{ $volumes }}
seccompProfiles: ["*"]
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
fsGroup: {type: RunAsAny}
{{- end }}
{{- if or .Values.podSecurityPolicy.enabled .Values.securityContextConstraints.enabled }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "portleak.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
rules:
  - apiGroups: [policy, security.openshift.io]
    resources: [podsecuritypolicies, securitycontextconstraints]
    resourceNames: [{{ include "portleak.clusterName" $ }}]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "portleak.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "portleak.name" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "portleak.account" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
