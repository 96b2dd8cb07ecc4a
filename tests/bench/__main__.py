"""Measures the part that its argument names, and fails if a figure misses its target."""

import sys

from bench import engines, figures, node, probes, stale
from rig.screen import run_program

PARTS = {
    "probes": probes.measure,
    "node": node.measure,
    "events": node.with_events,
    "legacy": node.legacy,
    "engines": engines.measure,
    "stale": stale.measure,
}


def main() -> int:
    PARTS[sys.argv[1]]()
    return 1 if figures.missed else 0


run_program(main, figures.screen)
