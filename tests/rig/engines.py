"""Real Docker and Podman, as root and rootless. An engine keeps running for the next case."""

import json
import pwd
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rig import net
from rig.system import Result, defer, eventually, has_exited, run, send_signal, sh, succeeds

HOST_PROGRAMS = ("-v", "/usr:/usr:ro", "-v", "/lib:/lib:ro", "-v", "/lib64:/lib64:ro")
"""Lends a container the guest's own programs, such as python3 and socat."""

_have_image: set[str] = set()


@dataclass(frozen=True)
class Container:
    id: str
    name: str


def web_server(name: str, port: int = 80) -> str:
    """A shell command that answers every request with `name`."""
    return f"echo {name} > /www/index.html; exec httpd -f -p {port} -h /www"


class Engine:
    """A command line like Docker's, with a `busybox` image.

    The engines of one class share their images, and import them once, but for one that `has_own_store`.
    """

    def __init__(self, *command: str, remove: tuple[str, ...] = ("rm", "-f"), has_own_store: bool = False):
        self.command, self._remove = command, remove
        self._names: list[str] = []
        if has_own_store or type(self).__name__ not in _have_image:
            self("import", "/opt/busybox.tar", "busybox")
        if not has_own_store:
            _have_image.add(type(self).__name__)
        defer(self._remove_the_rest)

    def __call__(self, *args: object, status: int | None = 0) -> Result:
        return run(*self.command, *args, status=status)

    def start(self, name: str, script: str, *flags: object) -> Container:
        self._names.append(name)
        started = self("run", "-d", "--name", name, *flags, "busybox", "sh", "-c", script)
        return Container(started.out.strip(), name)

    def create(self, name: str, script: str, *flags: object) -> Container:
        self._names.append(name)
        created = self("create", "--name", name, *flags, "busybox", "sh", "-c", script)
        return Container(created.out.strip(), name)

    def network(self, name: str, subnet: str, *flags: object) -> None:
        self("network", "create", "--subnet", subnet, *flags, name)
        defer(self, "network", "rm", name)
        defer(self._remove_the_rest)  # a network that is in use cannot go

    def refuse(self, name: str, *flags: object) -> None:
        """Asks for a container that cannot be started."""
        self._names.append(name)
        assert self("run", "-d", "--name", name, *flags, "busybox", "true", status=None).status

    def publish(self, name: str, port: int, *flags: object) -> Container:
        """Starts a web server on a published port, and waits until it answers."""
        container = self.start(name, web_server(name), "-p", f"{port}:80", *flags)
        eventually(lambda: net.answer(port) == name)
        return container

    def inspect(self, container: Container, field: str) -> str:
        return self("inspect", "-f", f"{{{{{field}}}}}", container.id).out.strip()

    def init_pid(self, container: Container) -> int:
        return int(self.inspect(container, ".State.Pid"))

    def remove(self, *containers: Container) -> None:
        self(*self._remove, *(container.name for container in containers))
        self.forget(*containers)

    def forget(self, *containers: Container) -> None:
        """These need not be removed when the case ends."""
        for container in containers:
            self._names.remove(container.name)

    def _remove_the_rest(self) -> None:
        # Podman's first try may only find out that conmon is gone.
        if self._names and self(*self._remove, *self._names, status=None).status != 0:
            self(*self._remove, *self._names)
        self._names.clear()


class Docker(Engine):
    """Starts dockerd with this daemon.json, unless it runs with that already."""

    CONFIG = Path("/etc/docker/daemon.json")

    def __init__(self, config: Mapping[str, object] | None = None):
        wanted = json.dumps(config or {})
        changed = not self.CONFIG.exists() or self.CONFIG.read_text() != wanted
        self.CONFIG.parent.mkdir(exist_ok=True)
        self.CONFIG.write_text(wanted)
        self.service("restart" if changed else "start")
        super().__init__("docker", has_own_store="userns-remap" in (config or {}))

    @staticmethod
    def service(verb: str) -> None:
        # Cases restart it more often than systemd's rate limit allows.
        run("systemctl", "reset-failed", status=None)
        assert succeeds("systemctl", verb, "docker.socket", "docker"), sh(
            "journalctl -n 40 -o cat -u docker"
        ).out

    @property
    def daemon_pid(self) -> int:
        return int(Path("/run/docker.pid").read_text())

    def freeze(self) -> None:
        send_signal(signal.SIGSTOP, self.daemon_pid)
        defer(self.thaw)

    def thaw(self) -> None:
        send_signal(signal.SIGCONT, self.daemon_pid)

    def crash_with(self, container: Container) -> None:
        """Kills dockerd and a container together, and waits for systemd to bring dockerd back."""
        daemon = self.daemon_pid
        send_signal(signal.SIGKILL, daemon, self.init_pid(container))
        eventually(lambda: has_exited(daemon) and self.daemon_pid != daemon, 120)
        run("systemctl", "start", "docker")  # returns when the start that is under way has ended


class Podman(Engine):
    def __init__(self, *options: str, launcher: Sequence[str] = ()) -> None:
        # As from a shell, not from a service: conmon then gets a scope of its own.
        command = (*launcher, "env", "-u", "INVOCATION_ID", "podman", *options)
        super().__init__(*command, remove=("rm", "-f", "-t", "0"))


class RootlessPodman(Engine):
    def __init__(self, *options: str) -> None:
        super().__init__(*as_user(), "podman", *options, remove=("rm", "-f", "-t", "0"))


class RootlessDocker(Engine):
    def __init__(self) -> None:
        user = as_user()
        launcher = "/usr/share/docker.io/contrib/dockerd-rootless.sh"
        run("modprobe", "-a", "overlay", "tun", "bridge", "veth", "nf_tables", "nft_compat")
        run(*user, "systemd-run", "--user", "--unit=dockerd", "-pDelegate=yes", "-EPATH", launcher)
        defer(run, *user, "systemctl", "--user", "stop", "dockerd")
        command = (*user, "docker", "-H", f"unix://{user_runtime_dir()}/docker.sock")
        eventually(lambda: succeeds(*command, "version"), 180)
        super().__init__(*command)


def user_runtime_dir() -> Path:
    return Path(f"/run/user/{pwd.getpwnam('user').pw_uid}")


def as_user() -> tuple[str, ...]:
    """Gives the plain user a session, and returns the words that run a program in it."""
    if not (user_runtime_dir() / "bus").exists():
        # pasta needs a default route to copy. This one leads nowhere, so a case's own must outrank it.
        sh("""
            ip link add uplink up type dummy
            ip address add 192.0.2.2/24 dev uplink
            ip route add default via 192.0.2.1 metric 100
            loginctl enable-linger user
        """)
        eventually((user_runtime_dir() / "bus").exists)
    return ("runuser", "-u", "user", "--", "env", "-C", "/", f"XDG_RUNTIME_DIR={user_runtime_dir()}")
