"""Processes that do one thing and then wait. They are forks, since a new Python takes a second to start."""

import ctypes
import gc
import os
import signal
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from rig.system import defer

Action = Callable[[], object]
PR_SET_NAME = 15


def rename(name: bytes) -> None:
    ctypes.CDLL(None).prctl(PR_SET_NAME, name)


def reuse_pid(pid: int) -> None:
    """Makes the next process get this pid, if it is free."""
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))


class Process:
    """Carries out `actions` and keeps what they return, such as sockets. `keep` are inherited descriptors."""

    def __init__(self, *actions: Action, keep: Sequence[int] = ()):
        reader, writer = os.pipe()
        # The child uses no lock that the webhook receiver's thread could hold.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if self.pid == 0:
            _live(actions, writer, keep)
        os.close(writer)
        self._reaped = False
        defer(self.kill)
        with os.fdopen(reader) as report:
            outcome = report.read()
        assert outcome == "done", outcome

    def kill(self) -> None:
        if not self._reaped:
            self._reaped = True
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)


def _live(actions: Sequence[Action], report: int, keep: Sequence[int]) -> None:
    try:
        gc.disable()  # a collected socket of the parent's would close a descriptor that is ours by then
        first = 3
        for descriptor in sorted([report, *keep]):
            os.closerange(first, descriptor)
            first = descriptor + 1
        os.closerange(first, 1 << 20)
        _kept = [action() for action in actions]
        os.write(report, b"done")
        os.close(report)
        while True:
            signal.pause()
    except BaseException:
        os.write(report, traceback.format_exc().encode())
    finally:
        os._exit(1)
