"""Graphs that are on both dashboards."""

from grafana_foundation_sdk.builders import timeseries

from panels import ON, steps
from promql import growth


def when_it_began() -> timeseries.Panel:
    return steps(
        "When it began",
        "Leaked and broken ports by kind. `portleak history PORT` says what happened then.",
        {
            "leak: {{kind}}": f"sum by (kind) (portleak_leaks{{{ON}}})",
            "broken: {{kind}}": f"sum by (kind) (portleak_broken_ports{{{ON}}})",
        },
    )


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
