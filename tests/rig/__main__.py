"""xtask's way in. `list` prints the cases, anywhere. `serve` runs those named on its input, in a guest."""

import os
import signal
import sys
import traceback
from pathlib import Path
from types import FrameType

from rig import catalog, system

LOG = Path("/tmp/case.log")
LOG_LINES_SHOWN = 120


def list_cases() -> None:
    for case in catalog.everything():
        for tier, guests in (("ci", case.guests), ("wide", case.wide_guests)):
            for guest in guests:
                print(case.name, tier, guest.kernel, guest.cgroups, guest.init, guest.docker, case.seconds)


def out_of_time(_signal: int, _frame: FrameType | None) -> None:
    raise SystemExit("the case ran out of time")


def explain(error: BaseException) -> str:
    """The traceback and the last frame's variables, which a plain `assert` does not show."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    variables = "".join(f"    {name} = {value!r:.1500}\n" for name, value in frame.f_locals.items())
    return "".join(traceback.format_exception(error)) + variables


def run_case(name: str) -> list[str]:
    """Runs a case and its clean-up, and returns what went wrong."""
    steps = system.begin_case()
    try:
        case = catalog.find(name)
        signal.alarm(case.seconds)
        case.body()
        while steps:
            steps.pop()()
    except (Exception, SystemExit) as error:
        # No clean-up after a failure: the next case gets a new guest.
        return [*system.attached_logs(), explain(error)]
    finally:
        signal.alarm(0)
    return []


def serve() -> None:
    system.require_guest()
    signal.signal(signal.SIGALRM, out_of_time)
    # Only the runner talks to xtask. Whatever a case or its children print goes to the log.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    print("ready", file=replies)
    for request in requests:
        name, *options = request.split()
        LOG.unlink(missing_ok=True)
        with LOG.open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        problems = run_case(name)
        lines = LOG.read_text(errors="replace").splitlines()
        shown = lines if "verbose" in options else lines[-LOG_LINES_SHOWN:] if problems else []
        for line in shown + "\n".join(problems).splitlines():
            print("|", line.replace("\x1b", "\\e"), file=replies)
        print("failed" if problems else "passed", file=replies)


if __name__ == "__main__":
    {"list": list_cases, "serve": serve}[sys.argv[1]]()
