{{- $hasAppArmorField := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- if and .Values.appArmorProfile (not $hasAppArmorField) }}
{{- $profiles := dict "Unconfined" "unconfined" "RuntimeDefault" "runtime/default" "Localhost" (print "localhost/" .Values.appArmorProfile.localhostProfile) }}
{{- $_ := set $annotations "container.apparmor.security.beta.kubernetes.io/portleak" (get $profiles .Values.appArmorProfile.type) }}
{{- end }}
{{- with .Values.webhook.urls }}
{{- $_ := set $annotations "checksum/webhook" (join " " . | sha256sum) }}
{{- end }}
{{- $capabilities := .Values.capabilities }}
{{- if .Values.reclaim.enabled }}
{{- $capabilities = append $capabilities "KILL" | uniq }}
{{- end -}}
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
      # Two agents on one node would compete for the port and the state directory.
      maxSurge: 0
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
      automountServiceAccountToken: false
      # A Service named portleak would otherwise set PORTLEAK_* variables.
      enableServiceLinks: false
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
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
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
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
              add: [{{ join ", " $capabilities }}]
            {{- range $key := list "seccompProfile" "seLinuxOptions" (ternary "appArmorProfile" "" $hasAppArmorField) }}
            {{- with get $.Values $key }}
            {{- dict $key . | toYaml | nindent 12 }}
            {{- end }}
            {{- end }}
          volumeMounts:
            - name: state
              mountPath: /run/portleak
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: state
          hostPath:
            path: {{ .Values.agent.stateDir | quote }}
            type: DirectoryOrCreate
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
