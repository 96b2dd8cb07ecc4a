apiVersion: 1
providers:
  - name: portleak
    type: file
    options:
      path: /etc/grafana/dashboards
