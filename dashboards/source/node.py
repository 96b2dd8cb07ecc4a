"""One node in depth."""

from grafana_foundation_sdk.builders import dashboard, timeseries
from grafana_foundation_sdk.models.common import VisibilityMode

import shared
import verdict
from panels import ON, board, graph, setting, timeline


def rate(metric: str, by: str, only: str = "") -> str:
    return f"sum by ({by}) (rate({metric}{{{ON}{only}}}[$__rate_interval]))"


def release_times(title: str, claims: str, flag: str) -> timeseries.Panel:
    only = f', claim=~"{claims}"'
    buckets = rate("portleak_port_release_seconds_bucket", "le", only)
    dashed = [
        setting("color", {"mode": "fixed", "fixedColor": "red"}),
        setting("custom.lineStyle", {"fill": "dash", "dash": [10, 10]}),
        setting("custom.fillOpacity", 0),
        setting("custom.showPoints", "never"),
    ]
    return (
        graph(
            title,
            f"From a container's death to the release. If healthy ones come near the grace, raise {flag}.",
            "s",
            {
                "median": f"histogram_quantile(0.5, {buckets})",
                "99th percentile": f"histogram_quantile(0.99, {buckets})",
                "grace": f"max(portleak_grace_seconds{{{ON}{only}}})",
            },
        )
        # Deaths are sparse, and a lone value draws no line.
        .show_points(VisibilityMode.ALWAYS)
        .override_by_name("grace", dashed)
    )


def build() -> dashboard.Dashboard:
    node = board("portleak / Node", "portleak-node", "One node's ports, and its agent's health.", one_node=True)
    verdict.add_to(node)
    up = f"min by (source) (portleak_source_up{{{ON}}})"
    return (
        node.with_row(dashboard.Row("What has happened?"))
        .with_panel(shared.when_it_began())
        .with_panel(shared.turned_away())
        .with_panel(shared.failed_binds_by_port())
        .with_panel(shared.automatic_reclaim())
        .with_row(dashboard.Row("Is the grace long enough?"))
        .with_panel(release_times("Time to release a socket", "socket", "--grace"))
        .with_panel(release_times("Time to release a forward or flow", "forward|conntrack", "--forward-grace"))
        .with_row(dashboard.Row("Is the agent well?"))
        .with_panel(
            timeline(
                "Sources",
                "Each probe, table and engine. An engine that is not installed has no row.",
                "{{source}}",
                f"2 * max by (source) (portleak_source_unsupported{{{ON}}}) or {up}",
            )
        )
        .with_panel(
            graph(
                "CPU",
                "Share of one core. The probes' time is charged to the processes that trigger them.",
                "percentunit",
                {"agent": rate("process_cpu_seconds_total", "instance")},
            )
        )
        .with_panel(
            graph(
                "Memory",
                "Resident memory of the agent's process.",
                "bytes",
                {"agent": f"max(process_resident_memory_bytes{{{ON}}})"},
            )
        )
    )
