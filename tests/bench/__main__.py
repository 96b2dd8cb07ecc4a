"""Measures the part that its argument names, and fails if a figure misses its target."""

import sys
from collections.abc import Callable

from bench import figures, node, paths, probes, stale
from rig.screen import run_program

PARTS: dict[str, Callable[[], None]] = {
    "node": lambda: node.usual("iptables-nft"),
    "legacy": lambda: node.usual("iptables-legacy"),
    "large": node.large,
    "paths": paths.measure,
    "probes": probes.measure,
    "stale": stale.measure,
}


def main() -> int:
    PARTS[sys.argv[1]]()
    return 1 if figures.missed else 0


run_program(main, figures.screen)
