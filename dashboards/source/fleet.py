"""Every node at once."""

from grafana_foundation_sdk.builders import common, dashboard

import shared
from panels import ON, board, listing, steps


def build() -> dashboard.Dashboard:
    fleet = board("portleak / Fleet", "portleak-fleet", "Leaked ports on every node.", one_node=False)
    shared.add_verdict(fleet)
    return (
        fleet.with_row(dashboard.Row("Nodes"))
        .with_panel(
            listing(
                "Nodes that leak",
                "Leaked ports on each node now, counting those beyond the 200 that are listed above.",
                [f"sum by (instance) (portleak_leaks{{{ON}}}) > 0"],
                {"instance": "Node", "Value": "Leaks"},
                "No node reports a leak",
            ).sort_by([common.TableSortByFieldState().display_name("Leaks").desc(True)])
        )
        .with_panel(
            listing(
                "Blind agents",
                'Where "no leaks" cannot be trusted: the agent is down, or one of its sources is.',
                [
                    f'min by (instance, source) (portleak_source_up{{{ON}, source!="probe_failed_binds"}}) == 0'
                    f' or label_replace(max by (instance) (up{{{ON}}}) == 0, "source", "the agent", "", "")'
                ],
                {"instance": "Node", "source": "What is down"},
                "No agent is known to be blind",
            )
        )
        .with_row(dashboard.Row("Over time"))
        .with_panel(shared.leaks_by_kind())
        .with_panel(
            steps(
                "Unreachable ports by kind",
                "Published ports of live containers that traffic does not reach.",
                {"{{kind}}": f"sum by (kind) (portleak_broken_ports{{{ON}}})"},
            )
        )
        .with_panel(shared.turned_away())
        .with_panel(shared.failed_binds())
        .with_panel(shared.failed_binds_by_port())
        .with_panel(shared.automatic_reclaim())
        .with_panel(
            steps(
                "New leaks",
                "Each leak counts once, when it starts, so this shows short ones too.",
                {"{{kind}}": f"sum by (kind) (increase(portleak_leaks_detected_total{{{ON}}}[$__rate_interval]))"},
            )
        )
        .with_panel(
            steps(
                "Agents by version",
                "Agents that answer. A dip is a rollout, or nodes that nobody watches.",
                {"{{version}}": f"count by (version) (group by (instance, version) (portleak_build_info{{{ON}}}))"},
            )
        )
    )
