"""The first row of both dashboards: whether anything is wrong, where, whom it hurts and what to type."""

from grafana_foundation_sdk.builders import dashboard, table
from grafana_foundation_sdk.models import dashboard as model

from panels import COLOURED, ON, colours, count, listing, setting, step, words
from promql import growth, joined, labelled, rewritten

PORT = "instance, protocol, port"
# `namespace` and `pod` are the agent's own, and are there only under Kubernetes.
NODE = "instance, namespace, pod"
OWNER = "owner_namespace, owner_pod, owner_container"
LEAKS = f"portleak_leak_info{{{ON}}}"
BROKEN = f"portleak_broken_port_info{{{ON}}}"
SOURCES_DOWN = (
    f'portleak_source_up{{{ON}, source!="probe_failed_binds"}} == 0'
    f" unless on (instance, source) portleak_source_unsupported{{{ON}}}"
)
AGENTS_DOWN = f"up{{{ON}}} == 0 unless on (instance) up{{{ON}}} == 1"
# A leak counts its own. What a firewall drops on a healthy port may be meant, and is only in the graph.
CLIENTS_LOST = (
    f"max by ({PORT}) (portleak_leak_turned_away{{{ON}}})"
    f" or (round(sum by ({PORT}) ({growth('portleak_turned_away_total', '5m')})) and on ({PORT}) {BROKEN})"
)
NO_HARM = "none yet"
IS_DOWN = "its agent is down"
POLLS = "polls, as its kernel allows no probes"


def add_to(board: dashboard.Dashboard) -> None:
    leaks = f"sum(portleak_leaks{{{ON}}})"
    numbers = [
        count("Leaked ports", "Ports that are still taken although their container is dead.", leaks, "red"),
        count(
            "Unreachable ports",
            "Published ports of live containers that traffic does not reach.",
            f"sum(portleak_broken_ports{{{ON}}})",
            "red",
        ),
        count(
            "Clients lost in 5 minutes",
            "Real clients that have failed on a leaked or unreachable port.",
            # An agent that reports no such port makes the 0.
            f"sum({CLIENTS_LOST}) or 0 * {leaks}",
            "red",
        ),
        count(
            "Open past the firewall",
            "Forwarded ports that let in clients whom the firewall would stop.",
            f"sum(portleak_firewall_bypassed_ports{{{ON}}})",
            "orange",
        ),
        count(
            "Nodes not fully watched",
            "Their agent is down or cannot use a source, so the other numbers may be too low.",
            f"count(group by (instance) (({AGENTS_DOWN}) or ({SOURCES_DOWN}))) or 0 * count(up{{{ON}}})",
            "orange",
        ),
    ]
    board.with_row(dashboard.Row("Is anything wrong?"))
    for panel, span in zip(numbers, (5, 5, 5, 5, 4), strict=True):
        board.with_panel(panel.span(span))
    board.with_panel(ports_in_trouble())
    board.with_panel(nodes_to_look_at())


def with_command(rows: str, on_host: str, in_cluster: str) -> str:
    """In the commands $3 is the label `ask`, and $1 and $2 are the agent's namespace and pod."""
    rows = joined(rows, "command", ";", "namespace", "pod", "ask")
    rows = rewritten(rows, "command", "(.+);(.+);(.*)", in_cluster)
    return rewritten(rows, "command", "(.*);(.*);(.*)", on_host)


def asking(rows: str) -> str:
    return with_command(rows, "sudo portleak $3", "kubectl -n $1 exec $2 -- portleak $3")


def named(rows: str, label: str, prefix: str, before: str = "") -> str:
    """NAMESPACE/POD/CONTAINER, or as much of it as there is."""
    rows = joined(rows, label, "/", f"{prefix}_namespace", f"{prefix}_pod", f"{prefix}_container")
    return rewritten(rows, label, "/*(.*?)/*", f"{before}$1")


def worst_harm() -> str:
    def where(series: str, harm: str) -> str:
        return labelled(f"group by ({PORT}) ({series})", "harm", harm)

    blocked = named(f"portleak_leak_blocked_info{{{ON}}}", "harm", "blocked", "blocks ")
    harms = [
        where(f"portleak_leak_misrouting{{{ON}}} > 0", "traffic goes to another container"),
        f"topk by ({PORT}) (1, group by ({PORT}, harm) ({blocked}))",
        where(f"portleak_leak_blocking{{{ON}}} > 0", "blocks a workload"),
        where(f"portleak_leak_turned_away{{{ON}}} > 0", "turns clients away"),
        where(BROKEN, "traffic does not reach it"),
        where(LEAKS, NO_HARM),
    ]
    return f" or on ({PORT}) ".join(harms)


def ports_in_trouble() -> table.Panel:
    def of(series: str, what: str) -> str:
        rows = f"group by ({NODE}, protocol, port, kind, {OWNER}) ({series})"
        return rewritten(rows, "kind", "(.*)", f"{what}: $1")

    started = f"1000 * round(max by ({PORT}) (portleak_leak_start_timestamp_seconds{{{ON}}}))"
    since = f'count_values by ({PORT}) ("since", {started})'
    leaks = f"{of(LEAKS, 'leak')} * on ({PORT}) group_left (since) {since}"
    rows = f"({leaks} or {of(BROKEN, 'broken')}) * on ({PORT}) group_left (harm) ({worst_harm()})"
    lost = f"{CLIENTS_LOST} or 0 * group by ({PORT}) ({BROKEN})"
    rows = named(f"{rows} * on ({PORT}) group_left () ({lost})", "container", "owner")
    rows = joined(rows, "port", "/", "port", "protocol")
    rows = asking(rewritten(joined(rows, "ask", "", "port"), "ask", "(.*)", "why $1"))
    columns = {
        "instance": "Node",
        "port": "Port",
        "kind": "Problem",
        "container": "Container",
        "harm": "Harm",
        "Value": "Clients lost",
        "since": "Since",
        "command": "Type this",
    }
    as_number = {"conversions": [{"targetField": "Since", "destinationType": "number"}]}
    worst_first = {"sort": [{"field": "Clients lost", "desc": True}]}
    harm = [setting("color", fixed("red")), setting("mappings", words({NO_HARM: (NO_HARM, "orange")}))]
    # A broken port has no start time, and its empty cell becomes 0.
    age = [setting("unit", "dateTimeFromNow"), setting("mappings", words({"0": ("-", "text")}))]
    return (
        listing(
            "Ports in trouble",
            "Leaks, whose container is dead, and broken ports of live ones. Up to 200 of each for a node.",
            rows,
            columns,
            ["protocol", "ask", "namespace", "pod", *OWNER.split(", ")],
            "No port is leaked or unreachable",
        )
        .with_transformation(step("convertFieldType", as_number))
        .with_transformation(step("sortBy", worst_first))
        .override_by_name("Harm", [COLOURED, *harm])
        .override_by_name("Clients lost", [COLOURED, setting("thresholds", colours("text", "red").build())])
        .override_by_name("Since", age)
        .height(8)
    )


def nodes_to_look_at() -> table.Panel:
    def found(series: str, finding: str, ask: str) -> str:
        return labelled(labelled(f"group by ({NODE}) ({series})", "finding", finding), "ask", ask)

    def each(series: str, label: str, finding: str) -> str:
        rows = rewritten(joined(series, "finding", "", label), "finding", "(.*)", finding)
        return labelled(f"group by ({NODE}, finding) ({rows})", "ask", "doctor")

    findings = [
        found(f"portleak_firewall_bypassed_ports{{{ON}}} > 0", "has ports open past the firewall", "exposed"),
        found(f"portleak_leaks_without_series{{{ON}}} > 0", "has more leaks than are listed", "scan"),
        found(f'portleak_ports{{{ON}, state="unknown"}} > 0', "has ports that cannot be judged", "scan"),
        found(f"increase(portleak_events_lost_total{{{ON}}}[5m]) > 0", "loses kernel events", "doctor"),
        found(f'portleak_source_unsupported{{{ON}, source="probe_exit"}}', POLLS, "doctor"),
        each(SOURCES_DOWN, "source", "cannot use $1"),
        each(f"portleak_auto_reclaim_stopped{{{ON}}} > 0", "cause", "has stopped automatic reclaim: $1"),
    ]
    down = with_command(found(AGENTS_DOWN, IS_DOWN, ""), "systemctl status portleak", "kubectl -n $1 describe pod $2")
    tones = words({IS_DOWN: (IS_DOWN, "red"), POLLS: (POLLS, "blue")})
    return (
        listing(
            "Nodes to look at",
            "What is open, and what keeps an agent from seeing or acting. Blue needs nothing done.",
            f"{down} or {asking(' or '.join(findings))}",
            {"instance": "Node", "finding": "Finding", "command": "Type this"},
            ["Value", "ask", "namespace", "pod"],
            "No node needs a look",
        )
        .override_by_name("Finding", [COLOURED, setting("color", fixed("orange")), setting("mappings", tones)])
        .height(6)
    )


def fixed(colour: str) -> model.FieldColor:
    return model.FieldColor(mode=model.FieldColorModeId.FIXED, fixed_color=colour)
