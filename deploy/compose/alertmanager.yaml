route:
  receiver: on-call
  # One notification for all of a host's leaks: a stuck engine leaks many ports at once.
  group_by: [alertname, instance]
  group_wait: 10s

# A leak that blocks or misroutes is not announced a second time as a plain leak.
inhibit_rules:
  - source_matchers: ['alertname =~ "PortLeakBlocksWorkload|PortLeakMisroutesTraffic"']
    target_matchers: ['alertname = "PortLeaked"']
    equal: [job, instance, protocol, port]

receivers:
  # As it stands this notifies nobody, and alerts show only on http://127.0.0.1:9093. Add your own:
  - name: on-call
    # webhook_configs:
    #   - url: https://alerts.example.com/hook
