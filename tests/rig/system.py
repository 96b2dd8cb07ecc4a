"""Running programs, waiting for conditions and cleaning up. A failed case shows a log of all three."""

import contextlib
import functools
import json
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Json = Any

_cleanup: list[Callable[[], object]] = []
_logs: list[Path] = []
_case_began = time.monotonic()


def begin_case() -> list[Callable[[], object]]:
    """Returns the list in which the new case's clean-up steps will gather."""
    global _case_began
    _case_began = time.monotonic()
    _logs.clear()
    return _cleanup


def defer(step: Callable[..., object], *args: object, **options: object) -> None:
    """Calls `step` when the case ends, after every step that is deferred later."""
    _cleanup.append(functools.partial(step, *args, **options))


@contextlib.contextmanager
def beyond_the_case() -> Iterator[None]:
    """What is started in this block lasts as long as the guest."""
    steps = len(_cleanup)
    yield
    del _cleanup[steps:]


def note(text: str) -> None:
    print(f"{time.monotonic() - _case_began:6.1f} {text}", flush=True)


def attach(log: Path) -> None:
    """A failed case shows its end, if it is among the last few."""
    if log not in _logs:
        _logs.append(log)


def attached_logs() -> list[str]:
    logs = [log for log in _logs if log.exists()]
    tails = {log: log.read_text(errors="replace").splitlines()[-25:] for log in logs[-4:]}
    return [f"{log.name}: {line:.400}" for log, lines in tails.items() for line in lines]


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self) -> Json:
        return json.loads(self.out)


def run(
    *words: object,
    status: int | None = 0,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    seconds: float = 120,
) -> Result:
    """Runs a program to its end, which must be with this exit `status` unless that is None."""
    argv = [str(word) for word in words]
    done = subprocess.run(
        argv, input=stdin.encode(), capture_output=True, env={**os.environ, **(env or {})}, timeout=seconds
    )
    result = Result(done.returncode, *(text.decode(errors="replace") for text in (done.stdout, done.stderr)))
    printed = " ".join((result.out[:4000] + result.err[:4000]).split())
    note(f"$ {shlex.join(argv):.200} => {result.status} {printed:.900}")
    assert status in (None, result.status), f"{argv} exits {result.status}:\n{result.out:.3000}{result.err}"
    return result


def sh(script: str, status: int | None = 0) -> Result:
    return run("bash", "-ec", script, status=status)


def succeeds(*words: object) -> bool:
    return run(*words, status=None).status == 0


class Background:
    """A program that runs beside the case, and is killed when the case ends."""

    def __init__(self, *words: object, env: Mapping[str, str] | None = None, stdout: int | None = None):
        argv = [str(word) for word in words]
        note(f"$ {shlex.join(argv):.300} &")
        self._log = scratch() / f"{Path(argv[0]).name}.log"
        attach(self._log)
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                argv, stdout=log if stdout is None else stdout, stderr=log, env={**os.environ, **(env or {})}
            )
        self.pid = self.process.pid
        defer(self.kill)

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def scratch() -> Path:
    """A new, empty directory."""
    directory = Path(tempfile.mkdtemp(prefix="", dir="/tmp"))
    directory.chmod(0o755)
    return directory


def small_disk(directory: Path, size: str) -> None:
    directory.mkdir()
    run("mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "small", directory)
    defer(run, "umount", directory)


def fill(directory: Path) -> Path:
    """Takes all the room on a small disk, until the file that is returned is deleted."""
    run("dd", "if=/dev/zero", f"of={directory}/filler", "bs=64k", status=1)
    return directory / "filler"


def eventually(probe: Callable[[], T | None], seconds: float = 150, pause: float = 0.05) -> T:
    """Calls `probe` until it returns something true. A failed assertion or system call means "not yet".

    A probe that asks the agent keeps an emulated engine busy, and a busy engine gets 120 s more grace.
    """
    deadline = time.monotonic() + seconds
    longest_pause = max(pause, 1)
    while time.monotonic() < deadline:
        with contextlib.suppress(AssertionError, OSError):
            if found := probe():
                return found
        time.sleep(pause)
        pause = min(pause * 1.5, longest_pause)
    found = probe()
    assert found, f"still {found!r} after {seconds} s"
    return found


def throughout(probe: Callable[[], object], seconds: float) -> None:
    """Asserts that `probe` stays true. Only for showing that something does not happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert probe()
        time.sleep(1)
    assert probe()


def send_signal(number: int, *pids: int) -> None:
    """Signals those of these processes that are still there."""
    note(f"signal {number!r} to {pids}")
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def has_exited(pid: int) -> bool:
    """True for a zombie too."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"ZX"
    except (FileNotFoundError, ProcessLookupError):
        return True
