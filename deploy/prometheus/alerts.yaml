# portleak's alerts. Prometheus loads this file as it is, and the chart's PrometheusRule is made from it.
# They expect job="portleak", and an `instance` label that names the node.
#
# An alert's labels are its identity, so they hold only what cannot change while a leak lasts. The owner,
# the kind and the agent's pod can, so the annotations look them up.
groups:
  - name: portleak-leaks
    rules:
      # The leaks as the agent last reported them. A node whose agent is being replaced keeps its leaks,
      # or they would resolve and page again. PortleakAgentDown fires before the 15 minutes run out.
      - record: portleak:leak_info:last_known
        expr: |
          portleak_leak_info{job="portleak"}
          or (
            portleak:leak_info:last_known{job="portleak"}
            unless on (job, instance) portleak_build_info{job="portleak"}
            and on (job, instance) present_over_time(portleak_build_info{job="portleak"}[15m])
          )

      # No `for`: the agent has already waited out its grace period.
      - alert: PortLeaked
        expr: |
          group by (job, instance, protocol, port) (portleak:leak_info:last_known{job="portleak"})
        labels:
          severity: warning
        annotations:
          summary: Port {{ $labels.port }}/{{ $labels.protocol }} on {{ $labels.instance }} is still taken after its container died.
          description: &leak |-
            {{- $port := printf "%s/%s" $labels.port $labels.protocol -}}
            {{- $this := printf "job=%q,instance=%q,protocol=%q,port=%q" $labels.job $labels.instance $labels.protocol $labels.port -}}
            {{- with printf "portleak:leak_info:last_known{%s}" $this | query }}{{ with (first .).Labels -}}
            Port {{ $port }} on {{ $labels.instance }} was left behind by
            {{- if .owner_pod }} pod {{ .owner_namespace }}/{{ .owner_pod }}
            {{- else if .owner_container }} container {{ .owner_container }}
            {{- else }} a container whose name is not known
            {{- end }} ({{ .kind }}{{ with .holder }}, held by {{ . }}{{ end }}).
            {{- if and .namespace .pod }} Next: kubectl -n {{ .namespace }} exec {{ .pod }} -- portleak why {{ $port }}
            {{- else }} Next, on that node: sudo portleak why {{ $port }}
            {{- end }}
            {{- end }}{{ end -}}

      - alert: PortLeakBlocksWorkload
        expr: |
          (
            max by (job, instance, protocol, port) (portleak_leak_blocking{job="portleak"})
            or max by (job, instance, protocol, port) (last_over_time(portleak_leak_blocking{job="portleak"}[15m]))
          ) == 1
          and on (job, instance, protocol, port) portleak:leak_info:last_known{job="portleak"}
        labels:
          severity: critical
        annotations:
          summary: Leaked port {{ $labels.port }}/{{ $labels.protocol }} on {{ $labels.instance }} keeps a live workload from using it.
          description: *leak

      - alert: PortLeakMisroutesTraffic
        expr: |
          (
            max by (job, instance, protocol, port) (portleak_leak_misrouting{job="portleak"})
            or max by (job, instance, protocol, port) (last_over_time(portleak_leak_misrouting{job="portleak"}[15m]))
          ) == 1
          and on (job, instance, protocol, port) portleak:leak_info:last_known{job="portleak"}
        labels:
          severity: critical
        annotations:
          summary: Leaked port {{ $labels.port }}/{{ $labels.protocol }} on {{ $labels.instance }} sends its traffic to another container.
          description: *leak

      - alert: PortLeakTurnsClientsAway
        expr: |
          (
            max by (job, instance, protocol, port) (portleak_leak_turned_away{job="portleak"})
            or max by (job, instance, protocol, port) (last_over_time(portleak_leak_turned_away{job="portleak"}[15m]))
          ) > 0
          and on (job, instance, protocol, port) portleak:leak_info:last_known{job="portleak"}
        labels:
          severity: critical
        annotations:
          summary: Leaked port {{ $labels.port }}/{{ $labels.protocol }} on {{ $labels.instance }} turns real clients away.
          description: *leak

      # For the pod's own team. `namespace` is the blocked pod's here, since routes and silences go by that.
      - alert: PodBlockedByLeakedPort
        expr: |
          group by (job, instance, protocol, port, namespace, blocked_namespace, blocked_pod) (
            label_replace(
              portleak_leak_blocked_info{job="portleak", blocked_pod!=""}
              or (
                last_over_time(portleak_leak_blocked_info{job="portleak", blocked_pod!=""}[15m])
                and on (job, instance, protocol, port) portleak:leak_info:last_known{job="portleak"}
                unless on (job, instance) portleak_build_info{job="portleak"}
              ),
              "namespace", "$1", "blocked_namespace", "(.*)"
            )
          )
        labels:
          severity: warning
        annotations:
          summary: Pod {{ $labels.blocked_namespace }}/{{ $labels.blocked_pod }} cannot have port {{ $labels.port }}/{{ $labels.protocol }} on {{ $labels.instance }}, which a dead container has left behind.
          description: "Next: kubectl portleak why pod/{{ $labels.blocked_pod }} -n {{ $labels.blocked_namespace }}"

      # The agent has waited out its grace here too. `last_over_time` bridges the replacement of an agent.
      - alert: PublishedPortUnreachable
        expr: |
          group by (job, instance, protocol, port) (
            portleak_broken_port_info{job="portleak"}
            or (
              last_over_time(portleak_broken_port_info{job="portleak"}[15m])
              and on (job, instance) last_over_time(portleak_broken_ports{job="portleak"}[15m]) > 0
              unless on (job, instance) portleak_build_info{job="portleak"}
            )
          )
        labels:
          severity: critical
        annotations:
          summary: Traffic to port {{ $labels.port }}/{{ $labels.protocol }} on {{ $labels.instance }} does not reach its live container.
          description: |-
            {{- $port := printf "%s/%s" $labels.port $labels.protocol -}}
            {{- $this := printf "job=%q,instance=%q,protocol=%q,port=%q" $labels.job $labels.instance $labels.protocol $labels.port -}}
            {{- with printf "portleak_broken_port_info{%s} or last_over_time(portleak_broken_port_info{%s}[15m])" $this $this | query }}{{ with (first .).Labels -}}
            Port {{ $port }} on {{ $labels.instance }} does not reach
            {{- if .owner_pod }} pod {{ .owner_namespace }}/{{ .owner_pod }}
            {{- else }} container {{ .owner_container }}
            {{- end }} ({{ .kind }}).
            {{- if and .namespace .pod }} Next: kubectl -n {{ .namespace }} exec {{ .pod }} -- portleak why {{ $port }}
            {{- else }} Next, on that node: sudo portleak why {{ $port }}
            {{- end }}
            {{- end }}{{ end -}}

      # It may well be meant, so it wakes nobody. /metrics does not say which ports.
      - alert: PortBypassesFirewall
        expr: |
          max by (job, instance) (last_over_time(portleak_firewall_bypassed_ports{job="portleak"}[5m])) > 0
        for: 10m
        labels:
          severity: info
        annotations:
          summary: A forwarded port on {{ $labels.instance }} is open to clients that the firewall would stop.
          description: |-
            {{- with printf "portleak_build_info{job=%q,instance=%q}" $labels.job $labels.instance | query }}{{ with (first .).Labels -}}
            The agent on {{ .instance }} can name each port, and how to close it.
            {{- if and .namespace .pod }} Next: kubectl -n {{ .namespace }} exec {{ .pod }} -- portleak exposed
            {{- else }} Next, on that node: sudo portleak exposed
            {{- end }}
            {{- end }}{{ end -}}

  - name: portleak-agents
    rules:
      - alert: PortleakAgentDown
        expr: |
          max by (job, instance) (up{job="portleak"}) == 0
          or absent(up{job="portleak"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Nothing is watching for leaked ports on {{ or $labels.instance "any node" }}.
          description: |-
            {{- if $labels.instance -}}
            {{- with printf "up{job=%q,instance=%q}" $labels.job $labels.instance | query }}{{ with (first .).Labels -}}
            Prometheus has not reached the agent on {{ .instance }} for 5 minutes.
            {{- if and .namespace .pod }} Next: kubectl -n {{ .namespace }} describe pod {{ .pod }}
            {{- else }} Next, on that node: systemctl status portleak
            {{- end }}
            {{- end }}{{ end -}}
            {{- else -}}
            Prometheus has no target with job="{{ $labels.job }}". Next: check its scrape configuration, or the PodMonitor's labels.
            {{- end -}}

      # A node that does all that its kernel allows pages nobody. Failed binds alone are not worth a page.
      - alert: PortleakSourceDown
        expr: |
          min by (job, instance, source) (portleak_source_up{job="portleak", source!="probe_failed_binds"}) == 0
          unless on (job, instance, source) portleak_source_unsupported{job="portleak"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: portleak on {{ $labels.instance }} cannot use its source {{ $labels.source }}, so it may miss leaks or report them late.
          description: &doctor |-
            {{- with printf "portleak_build_info{job=%q,instance=%q}" $labels.job $labels.instance | query }}{{ with (first .).Labels -}}
            The agent on {{ .instance }} can name the cause and the fix.
            {{- if and .namespace .pod }} Next: kubectl -n {{ .namespace }} exec {{ .pod }} -- portleak doctor
            {{- else }} Next, on that node: sudo portleak doctor
            {{- end }}
            {{- end }}{{ end -}}

      # One burst stays quiet, since the next census makes up for it: `for` is longer than the window.
      - alert: PortleakEventsLost
        expr: |
          sum by (job, instance) (increase(portleak_events_lost_total{job="portleak"}[10m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: portleak on {{ $labels.instance }} keeps losing kernel events, so it may report leaks late or without an owner.
          description: *doctor

      - alert: PortleakAutoReclaimStopped
        expr: |
          max by (job, instance, cause) (portleak_auto_reclaim_stopped{job="portleak", cause!="paused"}) == 1
        labels:
          severity: warning
        annotations:
          summary: portleak on {{ $labels.instance }} has stopped freeing leaked ports by itself ({{ $labels.cause }}).
          description: *doctor

      # One failed try stays quiet, since the call is repeated: `for` is longer than the window.
      - alert: PortleakDeliveryFailing
        expr: |
          group by (job, instance, to) (
            label_replace(
              increase(portleak_webhook_calls_total{job="portleak", result="failed"}[6m]) > 0
              or increase(portleak_webhook_calls_total{job="portleak", result="dropped"}[1h]) > 0,
              "to", "a webhook", "", ""
            )
            or label_replace(
              increase(portleak_kubernetes_calls_total{job="portleak", result="failed"}[6m]) > 0,
              "to", "the API server", "", ""
            )
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: portleak on {{ $labels.instance }} cannot deliver to {{ $labels.to }}, so someone may not hear of a leak.
          description: *doctor

      - alert: PortleakStateNotSaved
        expr: |
          max by (job, instance) (portleak_state_saved{job="portleak"}) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: portleak on {{ $labels.instance }} cannot save its state, so a restart would lose names and open alerts.
          description: *doctor

      - alert: PortleakHistoryNotWritten
        expr: |
          max by (job, instance) (portleak_history_written{job="portleak"}) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: portleak on {{ $labels.instance }} cannot write its history, so who had which port is being lost.
          description: *doctor
