{{- with .Values.events }}
{{- if .enabled -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "portleak.clusterName" $ }}
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  {{- if .nodeCondition }}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "portleak.clusterName" $ }}
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "portleak.clusterName" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "portleak.account" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- if and .restrictToOwnNode (include "portleak.since" (list $ "1.30")) }}
---
# RBAC cannot name "its own node", but a pod's token says which node that is.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "portleak.clusterName" $ }}
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [events, nodes/status]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:{{ $.Release.Namespace }}:{{ include "portleak.account" $ }}"
  variables:
    - name: node
      expression: request.userInfo.extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
    - name: isEvent
      expression: request.resource.resource == "events"
    - name: new
      expression: dyn(object)
    - name: old
      expression: dyn(oldObject)
  validations:
    - message: portleak may write only its own Events, as its own node
      expression: >-
        !variables.isEvent || [variables.new, variables.old].all(event, event == null || (
          event.source.?component.orValue("") == "portleak" && event.source.?host.orValue("?") == variables.node
          && (event.involvedObject.kind == "Pod"
            || (event.involvedObject.kind == "Node" && event.involvedObject.name == variables.node))))
    - message: portleak may change only the condition HostPortLeaked, of its own node
      expression: >-
        variables.isEvent || (variables.new.metadata.name == variables.node
          && ["labels", "annotations", "finalizers", "ownerReferences"].all(field,
            variables.new.metadata[?field] == variables.old.metadata[?field])
          && [variables.new, variables.old].all(node, node.status.all(field,
            field == "conditions" || variables.new.status[?field] == variables.old.status[?field]))
          && variables.new.status.?conditions.orValue([]).filter(it, it.type != "HostPortLeaked")
            == variables.old.status.?conditions.orValue([]).filter(it, it.type != "HostPortLeaked"))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "portleak.clusterName" $ }}
  labels:
    {{- include "portleak.labels" $ | nindent 4 }}
spec:
  policyName: {{ include "portleak.clusterName" $ }}
  validationActions: [Deny]
{{- end }}
{{- end }}
{{- end }}
