{{- define "portleak.name" -}}
{{- ternary .Release.Name (printf "%s-portleak" .Release.Name) (contains "portleak" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "portleak.selector" -}}
app.kubernetes.io/name: portleak
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "portleak.labels" -}}
{{ include "portleak.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The usual labels and some more, which win: (list $ MORE). */}}
{{- define "portleak.labelsWith" -}}
{{- mergeOverwrite (include "portleak.labels" (first .) | fromYaml) (last . | default dict) | toYaml -}}
{{- end }}

{{- define "portleak.image" -}}
{{- with .Values.image -}}
{{- if .digest -}}
{{ .repository }}@{{ .digest }}
{{- else -}}
{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}
{{- end -}}
{{- end -}}
{{- end }}

{{/* Not empty from this version of Kubernetes on: (list $ "1.19"). */}}
{{- define "portleak.since" -}}
{{- if semverCompare (printf ">=%s.0-0" (last .)) (first .).Capabilities.KubeVersion.Version }}yes{{ end }}
{{- end }}

{{/* For what has no namespace. */}}
{{- define "portleak.clusterName" -}}
{{- $name := include "portleak.name" . }}
{{- ternary $name (printf "%s-%s" .Release.Namespace $name) (eq .Release.Namespace $name) }}
{{- end }}

{{- define "portleak.account" -}}
{{- with .Values.serviceAccount }}
{{- .name | default (ternary (include "portleak.name" $) "default" .create) }}
{{- end }}
{{- end }}

{{- define "portleak.readKeySecret" -}}
{{- .Values.plugin.existingSecret | default (printf "%s-read-key" (include "portleak.name" .)) }}
{{- end }}

{{/* The agent's list of modes. YAML reads a bare on or off as a boolean. */}}
{{- define "portleak.autoReclaim" -}}
{{- with .Values.autoReclaim }}
{{- $modes := list (toString .mode) }}
{{- range $kind, $mode := .kinds }}
{{- $modes = append $modes (printf "%s=%v" $kind $mode) }}
{{- end }}
{{- $modes := join "," $modes | replace "true" "on" | replace "false" "off" }}
{{- if ne $modes "off" }}{{ $modes }}{{ end }}
{{- end }}
{{- end }}

{{- define "portleak.capabilities" -}}
{{- $old := .Values.oldRuntime | toString }}
{{- $capabilities := .Values.capabilities }}
{{- if or (eq $old "true") (and (eq $old "auto") (not (include "portleak.since" (list . "1.25")))) }}
{{- $capabilities = prepend (without $capabilities "BPF" "PERFMON") "SYS_ADMIN" }}
{{- end }}
{{- if or .Values.reclaim.enabled (regexMatch "(^|=)on(,|$)" (include "portleak.autoReclaim" .)) }}
{{- $capabilities = append $capabilities "KILL" }}
{{- end }}
{{- printf "[%s]" (uniq $capabilities | join ", ") }}
{{- end }}

{{/* The user's affinity, with what an agent needs required in each of its terms. */}}
{{- define "portleak.affinity" -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- /* These run no DaemonSet, so the rollout would never end. */}}
{{- $needed := list
  (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate"))
  (dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet"))
}}
{{- with .Values.architectures }}
{{- $needed = prepend $needed (dict "key" "kubernetes.io/arch" "operator" "In" "values" .) }}
{{- end }}
{{- $ofNodes := $affinity.nodeAffinity | default dict }}
{{- $terms := ($ofNodes.requiredDuringSchedulingIgnoredDuringExecution | default dict).nodeSelectorTerms | default (list (dict)) }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $needed) }}
{{- end }}
{{- $_ := set $ofNodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) }}
{{- $_ := set $affinity "nodeAffinity" $ofNodes }}
{{- toYaml $affinity }}
{{- end }}

{{/* As Kubernetes wrote a profile before it had a field for it. */}}
{{- define "portleak.profileAnnotation" -}}
{{- get (dict "Unconfined" "unconfined" "RuntimeDefault" "runtime/default" "Localhost" (print "localhost/" .localhostProfile)) .type }}
{{- end }}

{{/* Settings are variables, not flags, so that commands run with `kubectl exec` get them too. */}}
{{- define "portleak.env" -}}
{{- $agent := .Values.agent }}
{{- $modes := include "portleak.autoReclaim" . -}}
- name: PORTLEAK_NODE_NAME
  valueFrom:
    fieldRef:
      fieldPath: spec.nodeName
- name: NODE_IP
  valueFrom:
    fieldRef:
      fieldPath: status.hostIP
- name: PORTLEAK_LISTEN
  value: "[$(NODE_IP)]:{{ $agent.port }}"
{{- $settings := dict
  "GRACE" $agent.grace
  "FORWARD_GRACE" $agent.forwardGrace
  "INTERVAL" $agent.interval
  "LOG_LEVEL" $agent.logLevel
  "ENGINE" (join "," $agent.engines)
  "ALLOW_EXPOSED" (join "," $agent.allowExposed)
  "IGNORE_PORT" (join "," $agent.ignore.ports)
  "IGNORE_CONTAINER" (join "," $agent.ignore.containers)
  "IGNORE_NAMESPACE" (join "," $agent.ignore.namespaces)
  "RECLAIM" (ternary "" "disabled" .Values.reclaim.enabled)
  "HISTORY_DIR" (ternary "/var/lib/portleak" "off" .Values.history.enabled)
  "KUBERNETES_EVENTS" (ternary "enabled" "" .Values.events.enabled)
  "NODE_CONDITION" (ternary "enabled" "" .Values.events.nodeCondition)
  "READ_KEY_FILE" (ternary "/etc/portleak-read-key/key" "" .Values.plugin.enabled)
  "WEBHOOK_HEADERS_FILE" (and .Values.webhook.headersSecret "/etc/portleak-headers/headers")
  "AUTO_RECLAIM" $modes
  "AUTO_RECLAIM_DELAY" (and $modes .Values.autoReclaim.delay)
  "AUTO_RECLAIM_PER_HOUR" (and $modes .Values.autoReclaim.perHour)
  "AUTO_RECLAIM_BREAKER" (and $modes .Values.autoReclaim.breaker)
  "AUTO_RECLAIM_PAUSE_FILE" (and $modes "/etc/portleak-pause/paused")
}}
{{- if and .Values.events.nodeCondition (not .Values.events.enabled) }}
{{- fail "events.nodeCondition needs events.enabled" }}
{{- end }}
{{- range $name, $value := $settings }}
{{- if $value }}
- name: PORTLEAK_{{ $name }}
  value: {{ $value | quote }}
{{- end }}
{{- end }}
{{- with .Values.webhook }}
{{- if and .urls .existingSecret.name }}
{{- fail "webhook.urls and webhook.existingSecret.name are both set: keep one of them" }}
{{- else if or .urls .existingSecret.name }}
{{- $secret := .existingSecret }}
{{- range ternary (list "WEBHOOK") (list "WEBHOOK" "BROKEN_WEBHOOK") (empty .broken) }}
- name: PORTLEAK_{{ . }}
  valueFrom:
    secretKeyRef:
      name: {{ $secret.name | default (printf "%s-webhook" (include "portleak.name" $)) | quote }}
      key: {{ ternary "urls" $secret.key (empty $secret.name) | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}
