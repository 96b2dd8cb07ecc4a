{{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- $profiles := list "seLinuxOptions" }}
{{- if include "portleak.since" (list . "1.19") }}
{{- $profiles = prepend $profiles "seccompProfile" }}
{{- else if .Values.seccompProfile }}
{{- $_ := set $annotations "container.seccomp.security.alpha.kubernetes.io/portleak" (include "portleak.profileAnnotation" .Values.seccompProfile) }}
{{- end }}
{{- if include "portleak.since" (list . "1.30") }}
{{- $profiles = append $profiles "appArmorProfile" }}
{{- else if .Values.appArmorProfile }}
{{- $_ := set $annotations "container.apparmor.security.beta.kubernetes.io/portleak" (include "portleak.profileAnnotation" .Values.appArmorProfile) }}
{{- end }}
{{- with .Values.webhook.urls }}
{{- $_ := set $annotations "checksum/webhook" (join " " . | sha256sum) }}
{{- end }}
{{- $hasStartupProbe := include "portleak.since" (list . "1.18") -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "portleak.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "portleak.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "portleak.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      {{- if include "portleak.since" (list . "1.21") }}
      # Two agents on one node would compete for the port and the state directory.
      maxSurge: 0
      {{- end }}
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "portleak.labelsWith" (list . .Values.podLabels) | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      # The ports to watch are those of the node's network namespace.
      hostNetwork: true
      # Shows who holds them. The node's cgroups and engine sockets are reached through /proc/1/root,
      # which, unlike a mounted socket, still works after the engine restarts.
      hostPID: true
      dnsPolicy: {{ .Values.dnsPolicy }}
      serviceAccountName: {{ include "portleak.account" . }}
      automountServiceAccountToken: {{ .Values.events.enabled }}
      # A Service named portleak would otherwise set PORTLEAK_* variables.
      enableServiceLinks: false
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with include "portleak.affinity" . | fromYaml }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: portleak
          image: {{ include "portleak.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          env:
            {{- include "portleak.env" . | nindent 12 }}
          ports:
            - name: metrics
              containerPort: {{ .Values.agent.port }}
          {{- if $hasStartupProbe }}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          {{- end }}
          livenessProbe:
            {{- if not $hasStartupProbe }}
            initialDelaySeconds: 60
            {{- end }}
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            # Kubernetes grants capabilities to root only.
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: {{ include "portleak.capabilities" . }}
            {{- range $key := $profiles }}
            {{- with get $.Values $key }}
            {{- dict $key . | toYaml | nindent 12 }}
            {{- end }}
            {{- end }}
          volumeMounts:
            - name: state
              mountPath: /run/portleak
            {{- if .Values.history.enabled }}
            - name: history
              mountPath: /var/lib/portleak
            {{- end }}
            {{- if .Values.plugin.enabled }}
            - {name: read-key, mountPath: /etc/portleak-read-key, readOnly: true}
            {{- end }}
            {{- if include "portleak.autoReclaim" . }}
            - {name: pause, mountPath: /etc/portleak-pause, readOnly: true}
            {{- end }}
            {{- if .Values.webhook.headersSecret }}
            - {name: headers, mountPath: /etc/portleak-headers, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: state
          hostPath:
            path: {{ .Values.agent.stateDir | quote }}
            type: DirectoryOrCreate
        {{- if .Values.history.enabled }}
        - name: history
          hostPath:
            path: {{ .Values.history.dir | quote }}
            type: DirectoryOrCreate
        {{- end }}
        {{- if .Values.plugin.enabled }}
        - name: read-key
          secret: {secretName: {{ include "portleak.readKeySecret" . | quote }}, optional: true}
        {{- end }}
        {{- if include "portleak.autoReclaim" . }}
        # Helm does not manage it, so an upgrade does not end a pause.
        - name: pause
          configMap: {name: {{ include "portleak.name" . }}-pause, optional: true}
        {{- end }}
        {{- with .Values.webhook.headersSecret }}
        - name: headers
          secret: {secretName: {{ . | quote }}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
