"""Container-shaped cgroups. To the kernel they are containers, and they start in milliseconds."""

import ctypes
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from rig import net
from rig.agent import Agent
from rig.processes import Action, Process, Puppet, rename
from rig.system import defer

CGROUPS = Path("/sys/fs/cgroup")
MS_BIND, MS_REC, MS_PRIVATE, MNT_DETACH = 1 << 12, 1 << 14, 1 << 18, 2


class Shaped:
    """A container on the host's network and pids that no engine knows."""

    def __init__(self, path: str = "system.slice/docker-{id}.scope", id: str | None = None):
        self.id = id or secrets.token_hex(32)
        self.cgroup = CGROUPS / path.format(id=self.id)
        self.cgroup.mkdir(parents=True)
        self._members: list[Process] = []
        defer(self.remove)

    def start(self, *actions: Action, keep: Sequence[int] = ()) -> Process:
        """Starts a process in the container. The first one is its init."""
        self._members.append(Process(self._enter, *actions, keep=keep))
        return self._members[-1]

    def start_puppet(self, keep: Sequence[int] = ()) -> Puppet:
        self._members.append(puppet := Puppet(self._enter, keep=keep))
        return puppet

    def _enter(self) -> None:
        (self.cgroup / "cgroup.procs").write_text("0")
        if self._members:
            os.setns(os.pidfd_open(self._members[0].pid), _namespaces())
        else:
            isolate(self.id)

    def let_escape(self, process: Process, to: str = "") -> None:
        move(process, to)
        self._members.remove(process)

    def remove(self) -> None:
        while self._members:
            self._members.pop().kill()
        if self.cgroup.exists():
            self.cgroup.rmdir()


def _namespaces() -> int:
    """No constant, because the Python that lists the cases may be too old to have these."""
    return os.CLONE_NEWNS | os.CLONE_NEWUTS | os.CLONE_NEWIPC


def isolate(id: str | None = None) -> None:
    """Gives the caller namespaces and an empty root, as a runtime gives it the image. With an id, its
    /etc/hostname comes from a directory of that name."""
    os.unshare(_namespaces())
    libc = ctypes.CDLL(None)
    assert libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None) == 0
    assert libc.mount(b"image", b"/mnt", b"tmpfs", 0, None) == 0
    os.chdir("/mnt")
    if id:
        for directory in (id, "etc"):
            Path(directory).mkdir()
            Path(directory, "hostname").touch()
        assert libc.mount(f"{id}/hostname".encode(), b"etc/hostname", None, MS_BIND, None) == 0
    assert libc.pivot_root(b".", b".") == 0 and libc.umount2(b".", MNT_DETACH) == 0


def move(process: Process, cgroup: str) -> None:
    """Puts a process into a cgroup, which is made if need be."""
    if not (CGROUPS / cgroup).exists():
        (CGROUPS / cgroup).mkdir(parents=True)
        defer((CGROUPS / cgroup).rmdir)
        defer(process.kill)
    (CGROUPS / cgroup / "cgroup.procs").write_text(str(process.pid))


class Leaky(Shaped):
    """A container whose server will outlive it. `server.kill()` frees the port."""

    def __init__(
        self, port: int, *actions: Action, name: bytes = b"server", path: str = "docker/{id}"
    ) -> None:
        super().__init__(path)
        self.port = port
        self.start()
        self.server = self.start(lambda: rename(name), *(actions or [lambda: net.listener(port)]))

    def die(self) -> None:
        self.let_escape(self.server)
        self.remove()


def leak(agent: Agent, port: int, *actions: Action, name: bytes = b"server") -> Leaky:
    """Leaks a port, and waits until the agent has announced that."""
    container = Leaky(port, *actions, name=name)
    agent.knows(port, container.id)
    container.die()
    agent.webhook.wait_for("firing", port)
    return container
