global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: portleak
    static_configs:
      - targets: ["127.0.0.1:19642"]
        labels:
          # What alerts and dashboards call this host. Put its name here.
          instance: docker-host
