# xtask fills in the words in capitals.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yaml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:ALERTMANAGER_PORT"]

scrape_configs:
  # What the Prometheus Operator makes of the chart's PodMonitor. docs/kubernetes.md shows the same.
  - job_name: portleak
    kubernetes_sd_configs:
      - {role: pod, kubeconfig_file: KUBECONFIG}
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name, __meta_kubernetes_pod_container_port_name]
        regex: portleak;metrics
        action: keep
      - {source_labels: [__meta_kubernetes_pod_node_name], target_label: instance}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      # The node's address exists only inside QEMU, which forwards this port to it.
      - {target_label: __address__, replacement: "127.0.0.1:AGENT_PORT"}
