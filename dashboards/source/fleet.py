"""Every node at once."""

from grafana_foundation_sdk.builders import dashboard

import shared
import verdict
from panels import ON, board, steps


def build() -> dashboard.Dashboard:
    fleet = board("portleak / Fleet", "portleak-fleet", "Leaked and broken ports on every node.", one_node=False)
    verdict.add_to(fleet)
    new_leaks = f"sum by (instance) (increase(portleak_leaks_detected_total{{{ON}}}[$__rate_interval]))"
    return (
        fleet.with_row(dashboard.Row("What has happened?"))
        .with_panel(shared.when_it_began())
        .with_panel(shared.turned_away())
        .with_panel(
            steps(
                "New leaks by node",
                "The ten nodes with the most. Each leak counts when it starts, so this shows short ones too.",
                {"{{instance}}": f"topk(10, {new_leaks} > 0)"},
            ).span(8)
        )
        .with_panel(shared.failed_binds_by_port().span(8))
        .with_panel(shared.automatic_reclaim().span(8))
    )
