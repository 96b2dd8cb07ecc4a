# xtask fills in the words in capitals.
route:
  receiver: test
  group_by: ["..."]
  group_wait: 1s
  group_interval: 2s

receivers:
  - name: test
    webhook_configs:
      - {url: "http://127.0.0.1:RECEIVER_PORT/", send_resolved: true}
