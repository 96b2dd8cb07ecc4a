# Made by `cargo xtask deploy` from the Helm chart's defaults. For Kubernetes 1.30 and later.
apiVersion: v1
kind: Namespace
metadata:
  name: portleak
  labels:
    # No stricter level admits hostNetwork and hostPID.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: portleak
  namespace: "portleak"
  labels:
    app.kubernetes.io/name: portleak
    app.kubernetes.io/instance: "portleak"
    app.kubernetes.io/version: "0.3.0"
automountServiceAccountToken: false

---
# All that `kubectl portleak` needs, but for `reclaim --yes`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: portleak-reader
  namespace: "portleak"
  labels:
    app.kubernetes.io/name: portleak
    app.kubernetes.io/instance: "portleak"
    app.kubernetes.io/version: "0.3.0"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["portleak-reader:metrics"], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], resourceNames: ["portleak-read-key"], verbs: [get]}

---
# A reader's one way to the agents. The right to pods/proxy would open every port of every node.
apiVersion: v1
kind: Service
metadata:
  name: portleak-reader
  namespace: "portleak"
  labels:
    app.kubernetes.io/name: portleak
    app.kubernetes.io/instance: "portleak"
    app.kubernetes.io/version: "0.3.0"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: portleak
    app.kubernetes.io/instance: "portleak"
  ports:
    - {name: metrics, port: 19642, targetPort: metrics}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: portleak
  namespace: "portleak"
  labels:
    app.kubernetes.io/name: portleak
    app.kubernetes.io/instance: "portleak"
    app.kubernetes.io/version: "0.3.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: portleak
      app.kubernetes.io/instance: "portleak"
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # Two agents on one node would compete for the port and the state directory.
      maxSurge: 0
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: portleak
        app.kubernetes.io/name: portleak
        app.kubernetes.io/version: 0.3.0
    spec:
      # The ports to watch are those of the node's network namespace.
      hostNetwork: true
      # Shows who holds them. The node's cgroups and engine sockets are reached through /proc/1/root,
      # which, unlike a mounted socket, still works after the engine restarts.
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      serviceAccountName: portleak
      automountServiceAccountToken: false
      # A Service named portleak would otherwise set PORTLEAK_* variables.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kubernetes.io/arch
                operator: In
                values:
                - amd64
                - arm64
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
              - key: type
                operator: NotIn
                values:
                - virtual-kubelet
      containers:
        - name: portleak
          image: "localhost/portleak:0.3.0"
          imagePullPolicy: IfNotPresent
          args: [run]
          env:
            - name: PORTLEAK_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
            - name: PORTLEAK_LISTEN
              value: "[$(NODE_IP)]:19642"
            - name: PORTLEAK_FORWARD_GRACE
              value: "60s"
            - name: PORTLEAK_GRACE
              value: "10s"
            - name: PORTLEAK_HISTORY_DIR
              value: "/var/lib/portleak"
            - name: PORTLEAK_INTERVAL
              value: "15s"
            - name: PORTLEAK_LOG_LEVEL
              value: "info"
            - name: PORTLEAK_READ_KEY_FILE
              value: "/etc/portleak-read-key/key"
            - name: PORTLEAK_RECLAIM
              value: "disabled"
          ports:
            - name: metrics
              containerPort: 19642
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
          resources:
            limits:
              cpu: 500m
              memory: 192Mi
            requests:
              cpu: 10m
              memory: 48Mi
          securityContext:
            # Kubernetes grants capabilities to root only.
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, NET_ADMIN, SYS_RESOURCE]
            seccompProfile:
              type: RuntimeDefault
            seLinuxOptions:
              type: spc_t
            appArmorProfile:
              type: Unconfined
          volumeMounts:
            - name: state
              mountPath: /run/portleak
            - name: history
              mountPath: /var/lib/portleak
            - {name: read-key, mountPath: /etc/portleak-read-key, readOnly: true}
      volumes:
        - name: state
          hostPath:
            path: "/run/portleak"
            type: DirectoryOrCreate
        - name: history
          hostPath:
            path: "/var/lib/portleak"
            type: DirectoryOrCreate
        - name: read-key
          secret: {secretName: "portleak-read-key", optional: true}
