"""A second dockerd beside the usual one, whose unit mounts its own data at /var/lib/docker."""

import contextlib
import json
from pathlib import Path

from rig.engines import Engine
from rig.system import defer, eventually, run, scratch, sh, succeeds

UNIT = "second-docker.service"
CGROUP = Path("/sys/fs/cgroup/system.slice", UNIT)


class SecondDocker(Engine):
    """It has live restore, and its own containerd, socket and bridge. It writes no rules."""

    def __init__(self) -> None:
        home = scratch()
        data = Path("/var/lib/second-docker")
        data.mkdir(exist_ok=True)
        config = {
            "hosts": [f"unix://{home}/docker.sock"],
            "containerd": f"{home}/containerd.sock",
            "exec-root": f"{home}/exec",
            "pidfile": f"{home}/docker.pid",
            "bridge": "second0",
            "iptables": False,
            "live-restore": True,
        }
        (home / "daemon.json").write_text(json.dumps(config))
        (home / "containerd.toml").write_text(f"""
            version = 2
            root = "{home}/root"
            state = "{home}/state"
            disabled_plugins = ["io.containerd.grpc.v1.cri"]
            grpc.address = "{home}/containerd.sock"
        """)
        sh("ip link add second0 up type bridge; ip address add 172.31.0.1/24 dev second0")
        defer(run, "ip", "link", "del", "second0")
        # One unit for both, since the shims need the mounts that dockerd makes.
        daemons = f"""containerd --config {home}/containerd.toml &
            until [ -S {home}/containerd.sock ]; do sleep 1; done
            exec dockerd --config-file {home}/daemon.json"""
        properties = (f"-pBindPaths={data}:/var/lib/docker", "-pKillMode=process", "-pDelegate=yes")
        run("systemd-run", "--collect", "--unit", UNIT, *properties, "sh", "-c", daemons)
        defer(run, "rm", "-rf", data)
        defer(self._end)
        command = ("docker", "-H", f"unix://{home}/docker.sock")
        eventually(lambda: (home / "docker.sock").exists() and succeeds(*command, "version"), 180)
        super().__init__(*command, has_own_store=True)

    def stop(self) -> None:
        """Stops dockerd alone. Its containers run on, and the case has to end them."""
        run("systemctl", "stop", UNIT)
        self._names.clear()

    def _end(self) -> None:
        run("systemctl", "stop", UNIT, status=None)
        with contextlib.suppress(FileNotFoundError):
            (CGROUP / "cgroup.kill").write_text("1")
        eventually(lambda: not CGROUP.exists() or "populated 0" in (CGROUP / "cgroup.events").read_text())
