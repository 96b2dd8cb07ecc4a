"""Panels that are on both dashboards."""

from grafana_foundation_sdk.builders import common, dashboard, table, timeseries

from panels import ON, count, listing, setting, steps, words

PORT_LABELS = {
    "instance": "Node",
    "port": "Port",
    "protocol": "Protocol",
    "kind": "Kind",
    "owner_namespace": "Namespace",
    "owner_pod": "Pod",
    "owner_container": "Container",
}


def add_verdict(board: dashboard.Dashboard) -> None:
    """The first row. It is all green only if nothing leaks and every agent can see."""
    leaks = f"sum(portleak_leaks{{{ON}}})"
    # Per-leak series exist only during a leak. An agent that reports no leak makes the 0.
    none = f"0 * {leaks}"
    board.with_row(dashboard.Row("Is anything wrong?"))
    numbers = [
        count("Leaked ports", "Ports that are still taken although their container is dead.", leaks, "red"),
        count(
            "Blocking a workload",
            "Leaks on which a bind has failed, or that hide a live container's port.",
            f"sum(portleak_leak_blocking{{{ON}}}) or {none}",
            "red",
        ),
        count(
            "Misrouting traffic",
            "Leaks that forward to an address which another container has now.",
            f"sum(portleak_leak_misrouting{{{ON}}}) or {none}",
            "red",
        ),
        count(
            "Turning clients away",
            "Leaks on which a real client has failed in the last 5 minutes.",
            f"count(portleak_leak_turned_away{{{ON}}} > 0) or {none}",
            "red",
        ),
        count(
            "Unreachable ports",
            "Published ports of live containers that traffic does not reach.",
            f"sum(portleak_broken_ports{{{ON}}})",
            "red",
        ),
        count(
            "Open past the firewall",
            "Forwarded ports that let in clients whom the firewall would stop. `portleak exposed` lists them.",
            f"sum(portleak_firewall_bypassed_ports{{{ON}}})",
            "orange",
        ),
        count(
            "Ports not judged",
            "Ports whose state is unknown. `portleak ports` gives the reason for each.",
            f'sum(portleak_ports{{{ON}, state="unknown"}})',
            "orange",
        ),
        count(
            "Sources down",
            "Probes, tables and engines that an agent cannot use. `portleak doctor` gives the fix.",
            f'sum(1 - portleak_source_up{{{ON}, source!="probe_failed_binds"}})',
            "orange",
        ),
        count(
            "Agents down",
            "Agents that Prometheus cannot reach. Their nodes' leaks are missing from the other panels.",
            f"sum(1 - max by (instance) (up{{{ON}}}))",
            "red",
        ),
    ]
    for panel, span in zip(numbers, (3, 3, 3, 3, 3, 3, 2, 2, 2), strict=True):
        board.with_panel(panel.span(span))
    board.with_panel(leak_table())
    board.with_panel(broken_table())


def leak_table() -> table.Panel:
    labels = PORT_LABELS | {"holder": "Held by"}

    def described(metric: str) -> str:
        leak = "instance, protocol, port"
        info = f"group by ({', '.join(labels)}) (portleak_leak_info{{{ON}}})"
        return f"{info} * on ({leak}) group_left () max by ({leak}) ({metric}{{{ON}}})"

    flag = [
        setting("mappings", words(("no", "text"), ("yes", "red"))),
        setting("custom.cellOptions", {"type": "color-text"}),
    ]
    return (
        listing(
            "Leaks",
            "Every leak now, up to 200 a node. Run `portleak why PORT` on the node for the fix.",
            [
                f"time() - {described('portleak_leak_start_timestamp_seconds')}",
                described("portleak_leak_blocking"),
                described("portleak_leak_misrouting"),
                described("portleak_leak_turned_away"),
            ],
            labels | {"Value #A": "Age", "Value #B": "Blocking", "Value #C": "Misrouting", "Value #D": "Clients lost"},
            "No leak is reported",
        )
        .override_by_name("Age", [setting("unit", "s")])
        .override_by_name("Blocking", flag)
        .override_by_name("Misrouting", flag)
        .sort_by([common.TableSortByFieldState().display_name("Age").desc(True)])
        .span(24)
    )


def broken_table() -> table.Panel:
    return (
        listing(
            "Live containers that traffic does not reach",
            "Up to 200 a node. Run `portleak why PORT` on the node for the fix.",
            [f"group by ({', '.join(PORT_LABELS)}) (portleak_broken_port_info{{{ON}}})"],
            PORT_LABELS,
            "No broken port is reported",
        )
        .span(24)
        .height(5)
    )


def leaks_by_kind() -> timeseries.Panel:
    return steps(
        "Leaks by kind",
        "What the dead containers left behind. The runbook has the fix for each kind.",
        {"{{kind}}": f"sum by (kind) (portleak_leaks{{{ON}}})"},
    )


def failed_binds() -> timeseries.Panel:
    return steps(
        "Failed binds",
        "Binds refused with EADDRINUSE, by what had the port: a leak, or something alive.",
        {"{{blocker}}": f"sum by (blocker) (increase(portleak_bind_conflicts_total{{{ON}}}[$__rate_interval]))"},
    )


def growth(counter: str) -> str:
    """A port's series begins with its first count, which `increase` alone would leave out."""
    series = f"{counter}{{{ON}}}"
    return f"({series} unless {series} offset $__rate_interval) or increase({series}[$__rate_interval])"


def failed_binds_by_port() -> timeseries.Panel:
    by_port = f"sum by (protocol, port) ({growth('portleak_failed_binds_total')})"
    return steps(
        "Failed binds by port",
        "The ten ports with the most. `portleak history PORT` says who failed, and who had the port.",
        {"{{port}}/{{protocol}}": f"topk(10, {by_port})"},
    )


def turned_away() -> timeseries.Panel:
    each = f"sum by (protocol, port, reason) ({growth('portleak_turned_away_total')})"
    return steps(
        "Clients turned away",
        "Failed connection attempts, for the ten worst ports. `portleak why PORT` says what stops them.",
        {"{{port}}/{{protocol}}: {{reason}}": f"topk(10, {each})"},
    )


def automatic_reclaim() -> timeseries.Panel:
    return steps(
        "Automatic reclaim",
        "What the agents did about leaks, and how many are stopped. It is empty where the mode is off.",
        {
            "{{outcome}}": f"sum by (outcome) (increase(portleak_auto_reclaims_total{{{ON}}}[$__rate_interval]))",
            "stopped: {{cause}}": f"sum by (cause) (portleak_auto_reclaim_stopped{{{ON}}})",
        },
    )
