# promtool test rules deploy/prometheus/alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy node raises nothing
    input_series:
      - {series: 'up{job="portleak", instance="n1"}', values: 1x40}
      - {series: 'portleak_build_info{job="portleak", instance="n1"}', values: 1x40}
      - {series: 'portleak_source_up{job="portleak", instance="n1", source="nat"}', values: 1x40}
      - {series: 'portleak_source_up{job="portleak", instance="n1", source="probe_failed_binds"}', values: 0x40}
      - {series: 'portleak_events_lost_total{job="portleak", instance="n1", event="bind"}', values: 7x40}
      - {series: 'portleak_auto_reclaim_stopped{job="portleak", instance="n1", cause="paused"}', values: 1x40}
      - {series: 'portleak_webhook_calls_total{job="portleak", instance="n1", result="failed"}', values: 0 0 1x38}
      - {series: 'up{job="other", instance="n1"}', values: 0x40}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[40m])', eval_time: 40m, exp_samples: []}

  - name: a pod's leak names the pod and the command, at once, and ends with the leak
    input_series:
      - {series: 'portleak_build_info{job="portleak", instance="n1"}', values: 1x10}
      - series: 'portleak_leak_info{job="portleak", instance="n1", namespace="portleak", pod="portleak-a", protocol="tcp", port="80", kind="stale_forward", owner_pod="web-0", owner_namespace="shop"}'
        values: _ 1x3 stale
      - {series: 'portleak_leak_blocking{job="portleak", instance="n1", protocol="tcp", port="80"}', values: _ 0x3 stale}
      - {series: 'portleak_leak_misrouting{job="portleak", instance="n1", protocol="tcp", port="80"}', values: _ 0x3 stale}
    alert_rule_test:
      - {alertname: PortLeaked, eval_time: 0m, exp_alerts: []}
      - alertname: PortLeaked
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, job: portleak, instance: n1, protocol: tcp, port: "80"}
            exp_annotations:
              summary: Port 80/tcp on n1 is still taken after its container died.
              description: "Port 80/tcp on n1 was left behind by pod shop/web-0 (stale_forward). Next: kubectl -n portleak exec portleak-a -- portleak why 80/tcp"
      - {alertname: PortLeakBlocksWorkload, eval_time: 3m, exp_alerts: []}
      - {alertname: PortLeakMisroutesTraffic, eval_time: 3m, exp_alerts: []}
      - {alertname: PortLeaked, eval_time: 5m, exp_alerts: []}

  - name: a Docker host's leak that blocks, and one with no owner that misroutes
    input_series:
      - {series: 'portleak_build_info{job="portleak", instance="n1"}', values: 1x10}
      - series: 'portleak_leak_info{job="portleak", instance="n1", protocol="tcp", port="80", kind="orphaned_proxy", owner_container="web", holder="docker-proxy"}'
        values: 1x4 stale
      - {series: 'portleak_leak_blocking{job="portleak", instance="n1", protocol="tcp", port="80"}', values: 0 0 1 1 1 stale}
      - series: 'portleak_leak_info{job="portleak", instance="n1", protocol="udp", port="53", kind="stale_forward"}'
        values: 1x4 stale
      - {series: 'portleak_leak_misrouting{job="portleak", instance="n1", protocol="udp", port="53"}', values: 0 0 1 0 1 stale}
    alert_rule_test:
      - {alertname: PortLeakBlocksWorkload, eval_time: 1m, exp_alerts: []}
      - alertname: PortLeakBlocksWorkload
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: portleak, instance: n1, protocol: tcp, port: "80"}
            exp_annotations:
              summary: Leaked port 80/tcp on n1 keeps a live workload from using it.
              description: "Port 80/tcp on n1 was left behind by container web (orphaned_proxy, held by docker-proxy). Next, on that node: sudo portleak why 80/tcp"
      - alertname: PortLeakMisroutesTraffic
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: portleak, instance: n1, protocol: udp, port: "53"}
            exp_annotations:
              summary: Leaked port 53/udp on n1 sends its traffic to another container.
              description: "Port 53/udp on n1 was left behind by a container whose name is not known (stale_forward). Next, on that node: sudo portleak why 53/udp"
      - {alertname: PortLeakMisroutesTraffic, eval_time: 3m, exp_alerts: []}
      - {alertname: PortLeakBlocksWorkload, eval_time: 5m, exp_alerts: []}
      - {alertname: PortLeakMisroutesTraffic, eval_time: 5m, exp_alerts: []}

  - name: one unbroken alert while the agent's pod is replaced and the leak changes its kind
    input_series:
      - {series: 'portleak_build_info{job="portleak", instance="n1", pod="portleak-a"}', values: 1x2 stale}
      - {series: 'portleak_build_info{job="portleak", instance="n1", pod="portleak-b"}', values: _x6 1x4}
      - series: 'portleak_leak_info{job="portleak", instance="n1", namespace="portleak", pod="portleak-a", protocol="tcp", port="80", kind="orphaned_proxy", owner_container="web"}'
        values: 1x2 stale
      - series: 'portleak_leak_info{job="portleak", instance="n1", namespace="portleak", pod="portleak-b", protocol="tcp", port="80", kind="stale_forward", owner_container="web"}'
        values: _x6 1x4
      - {series: 'portleak_leak_blocking{job="portleak", instance="n1", pod="portleak-a", protocol="tcp", port="80"}', values: 1x2 stale}
      - {series: 'portleak_leak_blocking{job="portleak", instance="n1", pod="portleak-b", protocol="tcp", port="80"}', values: _x6 1x4}
    promql_expr_test:
      - expr: count_over_time(ALERTS{port="80"}[10m30s])
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="PortLeaked", alertstate="firing", severity="warning", job="portleak", instance="n1", protocol="tcp", port="80"}', value: 11}
          - {labels: '{alertname="PortLeakBlocksWorkload", alertstate="firing", severity="critical", job="portleak", instance="n1", protocol="tcp", port="80"}', value: 11}
    alert_rule_test:
      - alertname: PortLeaked
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: portleak, instance: n1, protocol: tcp, port: "80"}
            exp_annotations:
              summary: Port 80/tcp on n1 is still taken after its container died.
              description: "Port 80/tcp on n1 was left behind by container web (stale_forward). Next: kubectl -n portleak exec portleak-b -- portleak why 80/tcp"

  - name: an agent that goes away revives no old leak, and a removed node's leak ends after 15 minutes
    input_series:
      - {series: 'portleak_build_info{job="portleak", instance="n1"}', values: 1x4 stale}
      - {series: 'portleak_leak_info{job="portleak", instance="n1", protocol="tcp", port="80"}', values: 1 1 stale}
      - {series: 'portleak_leak_blocking{job="portleak", instance="n1", protocol="tcp", port="80"}', values: 1 1 stale}
      - {series: 'portleak_leak_info{job="portleak", instance="n1", protocol="tcp", port="81"}', values: 1x4 stale}
    promql_expr_test:
      - expr: count by (alertname, port) (ALERTS{port!=""})
        eval_time: 6m
        exp_samples: &only-81
          - {labels: '{alertname="PortLeaked", port="81"}', value: 1}
      - {expr: 'count by (alertname, port) (ALERTS{port!=""})', eval_time: 18m, exp_samples: *only-81}
      - {expr: 'ALERTS{port!=""}', eval_time: 20m, exp_samples: []}

  - name: agents that stay down are reported, one that restarts is not
    input_series:
      - {series: 'up{job="portleak", instance="n1", namespace="portleak", pod="portleak-a"}', values: 1 0x10}
      - {series: 'up{job="portleak", instance="n2"}', values: 1 0x10}
      - {series: 'up{job="portleak", instance="n3"}', values: 1 0 0 0 1x7}
    alert_rule_test:
      - {alertname: PortleakAgentDown, eval_time: 5m, exp_alerts: []}
      - alertname: PortleakAgentDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: portleak, instance: n1}
            exp_annotations:
              summary: Nothing is watching for leaked ports on n1.
              description: "Prometheus has not reached the agent on n1 for 5 minutes. Next: kubectl -n portleak describe pod portleak-a"
          - exp_labels: {severity: warning, job: portleak, instance: n2}
            exp_annotations:
              summary: Nothing is watching for leaked ports on n2.
              description: "Prometheus has not reached the agent on n2 for 5 minutes. Next, on that node: systemctl status portleak"

  - name: rules without any target say so
    input_series:
      - {series: 'up{job="other", instance="n1"}', values: 1x10}
    alert_rule_test:
      - alertname: PortleakAgentDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: portleak}
            exp_annotations:
              summary: Nothing is watching for leaked ports on any node.
              description: "Prometheus has no target with job=\"portleak\". Next: check its scrape configuration, or the PodMonitor's labels."

  - name: a source that stays down is reported, an engine's restart and a kernel's limit are not
    input_series:
      - {series: 'portleak_build_info{job="portleak", instance="n1", namespace="portleak", pod="portleak-a"}', values: 1x15}
      - {series: 'portleak_source_up{job="portleak", instance="n1", source="nat"}', values: 0x15}
      - {series: 'portleak_source_up{job="portleak", instance="n1", source="cri"}', values: 0x5 1x9}
      - {series: 'portleak_source_up{job="portleak", instance="n1", source="probe_exit"}', values: 0x15}
      - {series: 'portleak_source_unsupported{job="portleak", instance="n1", source="probe_exit"}', values: 1x15}
    alert_rule_test:
      - {alertname: PortleakSourceDown, eval_time: 9m, exp_alerts: []}
      - alertname: PortleakSourceDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: portleak, instance: n1, source: nat}
            exp_annotations:
              summary: portleak on n1 cannot use its source nat, so it may miss leaks or report them late.
              description: "The agent on n1 can name the cause and the fix. Next: kubectl -n portleak exec portleak-a -- portleak doctor"

  - name: steady loss of events is reported, one burst is not
    input_series:
      - {series: 'portleak_build_info{job="portleak", instance="n1"}', values: 1x30}
      - {series: 'portleak_events_lost_total{job="portleak", instance="n1", event="bind"}', values: 0+5x30}
      - {series: 'portleak_events_lost_total{job="portleak", instance="n2", event="bind"}', values: 0 9000x29}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing", instance="n2"}[30m])', eval_time: 30m, exp_samples: []}
    alert_rule_test:
      - {alertname: PortleakEventsLost, eval_time: 14m, exp_alerts: []}
      - alertname: PortleakEventsLost
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: portleak, instance: n1}
            exp_annotations:
              summary: portleak on n1 keeps losing kernel events, so it may report leaks late or without an owner.
              description: "The agent on n1 can name the cause and the fix. Next, on that node: sudo portleak doctor"

  - name: a broken port pages at once, outlasts the agent's absence, and ends when the agent says so
    input_series:
      - {series: 'portleak_build_info{job="portleak", instance="n1"}', values: 1x3 stale _x2 1x5}
      - {series: 'portleak_broken_ports{job="portleak", instance="n1", kind="lost_forward"}', values: 0 1x2 stale _x2 0x5}
      - series: 'portleak_broken_port_info{job="portleak", instance="n1", protocol="tcp", port="80", kind="lost_forward", owner_container="vault"}'
        values: _ 1x2 stale
    alert_rule_test:
      - {alertname: PublishedPortUnreachable, eval_time: 0m, exp_alerts: []}
      - alertname: PublishedPortUnreachable
        eval_time: 1m
        exp_alerts: &unreachable
          - exp_labels: {severity: critical, job: portleak, instance: n1, protocol: tcp, port: "80"}
            exp_annotations:
              summary: Traffic to port 80/tcp on n1 does not reach its live container.
              description: "Port 80/tcp on n1 does not reach container vault (lost_forward). Next, on that node: sudo portleak why 80/tcp"
      - {alertname: PublishedPortUnreachable, eval_time: 6m, exp_alerts: *unreachable}
      - {alertname: PublishedPortUnreachable, eval_time: 7m, exp_alerts: []}
      - {alertname: PortLeaked, eval_time: 2m, exp_alerts: []}

  - name: a blocked pod's alert has that pod's namespace, and not the agent's
    input_series:
      - {series: 'portleak_build_info{job="portleak", instance="n1"}', values: 1x10}
      - series: 'portleak_leak_blocked_info{job="portleak", instance="n1", namespace="portleak", pod="portleak-a", protocol="tcp", port="80", blocked_pod="web-1", blocked_namespace="shop"}'
        values: 1x2 stale
    alert_rule_test:
      - alertname: PodBlockedByLeakedPort
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, job: portleak, instance: n1, protocol: tcp, port: "80", namespace: shop, blocked_namespace: shop, blocked_pod: web-1}
            exp_annotations:
              summary: Pod shop/web-1 cannot have port 80/tcp on n1, which a dead container has left behind.
              description: "Next: kubectl portleak why pod/web-1 -n shop"
      - {alertname: PodBlockedByLeakedPort, eval_time: 4m, exp_alerts: []}

  - name: an open breaker, and calls that keep failing
    input_series:
      - {series: 'portleak_build_info{job="portleak", instance="n1"}', values: 1x30}
      - {series: 'portleak_auto_reclaim_stopped{job="portleak", instance="n1", cause="many_leaks"}', values: 0 1x20}
      - {series: 'portleak_webhook_calls_total{job="portleak", instance="n1", result="failed"}', values: 0+4x30}
    alert_rule_test:
      - {alertname: PortleakAutoReclaimStopped, eval_time: 0m, exp_alerts: []}
      - alertname: PortleakAutoReclaimStopped
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, job: portleak, instance: n1, cause: many_leaks}
            exp_annotations:
              summary: portleak on n1 has stopped freeing leaked ports by itself (many_leaks).
              description: "The agent on n1 can name the cause and the fix. Next, on that node: sudo portleak doctor"
      - {alertname: PortleakDeliveryFailing, eval_time: 9m, exp_alerts: []}
      - alertname: PortleakDeliveryFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: portleak, instance: n1, to: a webhook}
            exp_annotations:
              summary: portleak on n1 cannot deliver to a webhook, so someone may not hear of a leak.
              description: "The agent on n1 can name the cause and the fix. Next, on that node: sudo portleak doctor"

  - name: a disk that stays full, one that was full for a moment, and a history that is off
    input_series:
      - {series: 'portleak_build_info{job="portleak", instance="n1"}', values: 1x20}
      - {series: 'portleak_state_saved{job="portleak", instance="n1"}', values: 1 0x13 1x5}
      - {series: 'portleak_state_saved{job="portleak", instance="n2"}', values: 1x8 0x4 1x6}
      - {series: 'portleak_history_written{job="portleak", instance="n1"}', values: 1 0x13 1x5}
      - {series: 'portleak_history_written{job="portleak", instance="n2"}', values: 1x8 0x4 1x6}
      - {series: 'portleak_state_saved{job="portleak", instance="n3"}', values: 1x20}
    alert_rule_test:
      - {alertname: PortleakStateNotSaved, eval_time: 10m, exp_alerts: []}
      - alertname: PortleakStateNotSaved
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: portleak, instance: n1}
            exp_annotations:
              summary: portleak on n1 cannot save its state, so a restart would lose names and open alerts.
              description: "The agent on n1 can name the cause and the fix. Next, on that node: sudo portleak doctor"
      - {alertname: PortleakStateNotSaved, eval_time: 15m, exp_alerts: []}
      - {alertname: PortleakHistoryNotWritten, eval_time: 10m, exp_alerts: []}
      - alertname: PortleakHistoryNotWritten
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: portleak, instance: n1}
            exp_annotations:
              summary: portleak on n1 cannot write its history, so who had which port is being lost.
              description: "The agent on n1 can name the cause and the fix. Next, on that node: sudo portleak doctor"
      - {alertname: PortleakHistoryNotWritten, eval_time: 15m, exp_alerts: []}

  - name: a port that stays open past the firewall, and one that was so for a moment
    input_series:
      - {series: 'portleak_build_info{job="portleak", instance="n1"}', values: 1x20}
      - {series: 'portleak_firewall_bypassed_ports{job="portleak", instance="n1"}', values: 0 2x13 0x5}
      - {series: 'portleak_firewall_bypassed_ports{job="portleak", instance="n2"}', values: 0x8 1x4 0x6}
    alert_rule_test:
      - {alertname: PortBypassesFirewall, eval_time: 10m, exp_alerts: []}
      - alertname: PortBypassesFirewall
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: info, job: portleak, instance: n1}
            exp_annotations:
              summary: A forwarded port on n1 is open to clients that the firewall would stop.
              description: "The agent on n1 can name each port, and how to close it. Next, on that node: sudo portleak exposed"
      - {alertname: PortBypassesFirewall, eval_time: 15m, exp_alerts: []}

  - name: a leak that clients dial, until it ends
    input_series:
      - {series: 'portleak_build_info{job="portleak", instance="n1"}', values: 1x10}
      - {series: 'portleak_leak_info{job="portleak", instance="n1", protocol="tcp", port="80", kind="stale_forward", owner_container="web"}', values: 1x5 stale}
      - {series: 'portleak_leak_turned_away{job="portleak", instance="n1", protocol="tcp", port="80"}', values: 0x2 7x2 stale}
    alert_rule_test:
      - {alertname: PortLeakTurnsClientsAway, eval_time: 2m, exp_alerts: []}
      - alertname: PortLeakTurnsClientsAway
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: portleak, instance: n1, protocol: tcp, port: "80"}
            exp_annotations:
              summary: Leaked port 80/tcp on n1 turns real clients away.
              description: "Port 80/tcp on n1 was left behind by container web (stale_forward). Next, on that node: sudo portleak why 80/tcp"
      - {alertname: PortLeakTurnsClientsAway, eval_time: 7m, exp_alerts: []}
