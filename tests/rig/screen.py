"""The line to xtask. Only what is written to it is shown; all other output goes to a log."""

import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from rig import system

LOG = Path("/tmp/case.log")


def take() -> TextIO:
    if "portleak.guest=1" not in Path("/proc/cmdline").read_text().split():
        raise SystemExit("this kills processes and rewrites the firewall; run it with `cargo xtask`")
    screen = os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
    start_log()
    return screen


def start_log() -> None:
    LOG.unlink(missing_ok=True)
    with LOG.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def log_lines() -> list[str]:
    return LOG.read_text(errors="replace").splitlines()


def explain(error: BaseException) -> list[str]:
    """The log's end, the traceback, and the last frame's variables, which a plain `assert` does not show."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    variables = [f"    {name} = {value!r:.1000}" for name, value in frame.f_locals.items()]
    trace = "".join(traceback.format_exception(error)).splitlines()
    return [*log_lines()[-60:], *system.attached_logs(), *trace, *variables]


def run_program(main: Callable[[], int | None], screen: TextIO) -> None:
    """Runs the demo or the benchmark, and exits."""
    try:
        raise SystemExit(main())
    except Exception as error:
        print(*explain(error), sep="\n", file=screen)
        raise SystemExit(2) from error
