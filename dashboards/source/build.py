"""Prints a dashboard as JSON: build.py fleet|node. `cargo xtask deploy` runs this."""

import json
import sys

from grafana_foundation_sdk.cog.encoder import JSONEncoder

import fleet
import node

if __name__ == "__main__":
    dashboard = {"fleet": fleet.build, "node": node.build}[sys.argv[1]]().build()
    for number, panel in enumerate(dashboard.panels or [], start=1):
        panel.id_val = number
    for link in dashboard.links or []:
        # The SDK's default hides a link in a menu.
        link.placement = None  # type: ignore[assignment]
    for variable in dashboard.templating.list_val or []:
        # The SDK writes these for every variable, but only an interval has them.
        variable.auto = variable.auto_count = variable.auto_min = None
    print(json.dumps(dashboard, cls=JSONEncoder, indent=2, sort_keys=True))
