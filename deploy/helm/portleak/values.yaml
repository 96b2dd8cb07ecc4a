image:
  # Where the image is. One under localhost/ has to be loaded on each node.
  repository: localhost/portleak
  # Empty means the chart's appVersion.
  tag: ""
  # "sha256:..." pins the image, and wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

agent:
  # /metrics, /healthz and /readyz are served on this port of the node's own address.
  port: 19642
  # How long a dead container's socket may stay before it is a leak.
  grace: 10s
  # The same for NAT rules and conntrack entries, which a healthy node removes later.
  forwardGrace: 60s
  # The longest time between two looks at the node.
  interval: 15s
  logLevel: info
  # On the node. It carries owners and leaks over from one agent pod to the next.
  stateDir: /run/portleak
  # Engines whose socket is in an unusual place, as KIND=SOCKET with the node's path:
  # ["cri=/opt/run/containerd.sock"]. The usual places are found without this.
  engines: []
  ignore:
    ports: []
    containers: []
    namespaces: []
  # Ports that are meant to be open past the firewall, and raise no alert for it: [443, "30000-32767"]
  allowExposed: []

# The agent can post each leak to a webhook by itself, with no Prometheus in between.
webhook:
  # Kept in a Secret, since such a URL is usually a credential. slack=, teams=, discord= or pagerduty= may come first.
  urls: []
  # Or a Secret of your own, whose key holds the URLs separated by commas.
  existingSecret:
    name: ""
    key: urls
  # Also posts live pods' ports that traffic does not reach. Such a call has `broken` in place of `leak`.
  broken: false
  # A Secret of your own, whose key `headers` has lines such as "Authorization: Bearer TOKEN".
  headersSecret: ""

reclaim:
  # Lets `portleak reclaim PORT --yes` act when it is run in the agent's pod, and adds CAP_KILL.
  enabled: false

# The agent frees leaks by itself. docs/automatic-reclaim.md has the rules, and how to pause it.
autoReclaim:
  # "off", dry-run or "on". With "on" for any kind, CAP_KILL is added.
  mode: "off"
  # Another mode for single kinds: {stale_forward: "on"}
  kinds: {}
  delay: 60s
  perHour: 10
  # Leaks of so many containers at once stop it.
  breaker: 5

events:
  # Writes Events on the Node and on a pod that a leak blocks, and names that pod in metrics and alerts.
  # This gives the agent an API token, with which it may list pods and write Events.
  enabled: false
  # Also keeps the Node's condition HostPortLeaked.
  nodeCondition: false
  # From Kubernetes 1.30, an admission policy holds each agent's writes to its own node.
  restrictToOwnNode: true

# Lets `kubectl portleak` ask the agents. Only someone who has the read key gets an answer.
plugin:
  enabled: true
  # A Secret of your own, whose `key` has 32 random characters or more. Without one, Helm makes it, or under
  # Argo CD and `helm template` the plugin does, the first time that an administrator runs it.
  existingSecret: ""
  # Who may ask, beside the cluster's administrators: [{kind: Group, name: on-call}]
  readers: []

history:
  enabled: true
  # On the node.
  dir: /var/lib/portleak

serviceAccount:
  create: true
  # Empty means the release's name, or without `create` the namespace's default.
  name: ""
# For clusters before 1.25 that enforce these.
podSecurityPolicy:
  enabled: false
# For OpenShift.
securityContextConstraints:
  enabled: false

# Docker before 23, containerd before 1.6.9 and CRI-O up to 1.30 do not let CAP_BPF load probes. With true,
# CAP_SYS_ADMIN takes the place of BPF and PERFMON. "auto" does that before Kubernetes 1.25.
oldRuntime: auto

# Every other capability is dropped. docs/kubernetes.md says what is lost without each of these.
capabilities:
  - BPF # load the probes
  - PERFMON # let them trace and read kernel memory
  - SYS_PTRACE # see which process holds a socket, and reach the node's files through /proc/1/root
  - DAC_READ_SEARCH # list other users' descriptors when the BPF iterator cannot be used
  - NET_ADMIN # read NAT rules and conntrack
  - SYS_RESOURCE # lock memory for BPF maps, before Linux 5.11

# The runtime's default filter allows bpf(2) to a container that has CAP_BPF.
seccompProfile:
  type: RuntimeDefault
# The default AppArmor profile and SELinux type both forbid looking into the node's processes.
appArmorProfile:
  type: Unconfined
seLinuxOptions:
  type: spc_t

resources:
  requests:
    cpu: 10m
    memory: 48Mi
  limits:
    cpu: 500m
    memory: 192Mi

nodeSelector:
  kubernetes.io/os: linux
# Those that the image has. An empty list allows every node.
architectures: [amd64, arm64]
# Ports leak on cordoned, NotReady and special-purpose nodes too.
tolerations:
  - operator: Exists
affinity: {}
# With one of the system's classes comes the ResourceQuota that GKE asks for.
priorityClassName: ""
# Lets a webhook URL name a Service. With "Default", webhooks do not depend on cluster DNS.
dnsPolicy: ClusterFirstWithHostNet
# How many nodes are without an agent at once during an upgrade.
maxUnavailable: 10%
podLabels: {}
podAnnotations: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# The `job` label that the PodMonitor sets and the alerts select.
job: portleak

# These two need the Prometheus Operator. kube-prometheus-stack picks up only what carries its
# release's name: set additionalLabels to {release: NAME}.
podMonitor:
  enabled: false
  additionalLabels: {}
  interval: 15s
prometheusRule:
  enabled: false
  additionalLabels: {}
  # Added to every alert, for routing.
  alertLabels: {}
  # Names of alerts to leave out.
  disabled: []
  # Where you serve docs/alerts.md. Each alert then gets a runbook_url that leads to its section.
  runbookUrl: ""

# A ConfigMap with both dashboards, for Grafana's sidecar.
dashboards:
  enabled: false
  # Empty means the release's namespace.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}
