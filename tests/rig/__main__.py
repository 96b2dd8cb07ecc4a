"""xtask's way in. `list` prints the cases, anywhere. `serve` runs those named on its input, in a guest."""

import contextlib
import os
import signal
import sys
from types import FrameType

from rig import alarmist, catalog, looks, screen, system
from rig.agent import Agent


def list_cases() -> None:
    for case in catalog.everything():
        tiers = {"ci": case.guests, "wide": case.wide_guests, "alarmist": case.alarmist_guests}
        for tier, guests in tiers.items():
            for guest in guests:
                host = (guest.arch, guest.kernel, guest.cgroups, guest.init, guest.docker, guest.extra)
                print(case.name, tier, *host, case.seconds)


def out_of_time(_signal: int, _frame: FrameType | None) -> None:
    raise SystemExit("the case ran out of time")  # the one exception that no retry loop swallows


def run_case(name: str, with_alarmist: bool) -> list[str]:
    """Runs a case and its clean-up, and returns what went wrong."""
    screen.start_log()
    steps = system.begin_case()
    try:
        case = catalog.find(name)
        signal.alarm(case.seconds)
        # A look-alike has to be left alone even by an agent that frees leaks by itself.
        os.environ["PORTLEAK_AUTO_RECLAIM"] = "on" if case.is_lookalike else ""
        os.environ["PORTLEAK_AUTO_RECLAIM_DELAY"] = "0s" if case.is_lookalike else ""
        with alarmist.beside_the_case() if with_alarmist else contextlib.nullcontext():
            case.body()
        for agent in Agent.running:
            looks.compare_cached_with_full(agent)
        while steps:
            steps.pop()()
    except (Exception, SystemExit) as error:
        # No clean-up after a failure: the next case gets a new guest.
        return screen.explain(error)
    finally:
        signal.alarm(0)
    return []


def serve() -> None:
    requests, replies = os.fdopen(os.dup(0)), screen.take()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGALRM, out_of_time)
    print("ready", file=replies)
    for request in requests:
        name, *options = request.split()
        problems = run_case(name, "alarmist" in options)
        for line in problems or (screen.log_lines() if "verbose" in options else []):
            print("|", line.replace("\x1b", "\\e"), file=replies)
        print("failed" if problems else "passed", file=replies)


if __name__ == "__main__":
    {"list": list_cases, "serve": serve}[sys.argv[1]]()
