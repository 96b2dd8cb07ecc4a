"""Real Nomad: a server and a client in one process, with `exec` tasks on its CNI bridge."""

import json
import tempfile
import urllib.request
from pathlib import Path

from rig import net
from rig.system import Json, defer, eventually, run, sh

HOUR = 3600 * 10**9
TASKS = Path("/sys/fs/cgroup/nomad.slice/share.slice")

CONFIG = {
    "bind_addr": "127.0.0.1",
    "advertise": dict.fromkeys(("http", "rpc", "serf"), "127.0.0.1"),
    "disable_update_check": True,
    "consul": {"auto_advertise": False, "server_auto_join": False, "client_auto_join": False},
    # A busy guest misses heartbeats, and the server would then replace the allocation.
    "server": {"enabled": True, "bootstrap_expect": 1, "heartbeat_grace": "1h"},
    "client": {
        "enabled": True,
        "servers": ["127.0.0.1"],
        "cni_path": "/usr/lib/cni",
        "network_interface": "lo",
        "cpu_total_compute": 4000,
        # The default copies all of /usr for each task.
        "chroot_env": {"/usr/bin/busybox": "/bin/busybox"},
        "options": {
            "driver.allowlist": "exec",
            "fingerprint.denylist": "env_aws,env_azure,env_digitalocean,env_gce,consul,vault",
        },
    },
}


def api(path: str, body: Json = None) -> Json:
    """Reads `path`, or writes `body` to it. Nomad's own command takes seconds to start in a guest."""
    data, method = (None, "GET") if body is None else (json.dumps(body).encode(), "PUT")
    request = urllib.request.Request(f"http://127.0.0.1:4646/v1/{path}", data, method=method)
    with urllib.request.urlopen(request, timeout=60) as response:
        return json.load(response)


def task(name: str, script: str, **more: Json) -> Json:
    return {
        "Name": name,
        "Driver": "exec",
        "Config": {"command": "/bin/busybox", "args": ["sh", "-c", script]},
        # A task that dies stays between restarts for the rest of the case.
        "RestartPolicy": {"Attempts": 2, "Delay": HOUR, "Interval": 24 * HOUR, "Mode": "delay"},
        **more,
    }


class Allocation:
    """A web server on a static port. With `held`, its prestart task waits for a template until `release`."""

    def __init__(self, name: str, port: int, held: bool = False):
        self.name, self.port = name, port
        tasks = [task("serve", f"echo {name} > /local/index.html; exec /bin/busybox httpd -f -h /local")]
        if held:
            text = f'{{{{ with nomadVar "nomad/jobs/{name}" }}}}{{{{ .ready }}}}{{{{ end }}}}'
            template = {"EmbeddedTmpl": text, "DestPath": "local/ready"}
            tasks.append(task("prepare", "true", Lifecycle={"Hook": "prestart"}, Templates=[template]))
        network = {"Mode": "bridge", "ReservedPorts": [{"Label": "http", "Value": port, "To": 80}]}
        group = {"Name": name, "Networks": [network], "Tasks": tasks}
        api("jobs", {"Job": {"ID": name, "TaskGroups": [group]}})
        self.id: str = eventually(lambda: api(f"job/{name}/allocations"))[0]["ID"]
        eventually(self.rules, 120)

    def release(self) -> None:
        api(f"var/nomad/jobs/{self.name}", {"Items": {"ready": "yes"}})

    def serves(self) -> bool:
        return net.answer(self.port) == self.name

    def rules(self) -> list[str]:
        """Nomad maps every port for both TCP and UDP."""
        return [rule for rule in net.nat_rules() if f"--dport {self.port} -j DNAT" in rule]

    def last_event(self, task: str) -> str:
        states = api(f"allocation/{self.id}").get("TaskStates") or {}
        return str(states[task]["Events"][-1]["Type"]) if task in states else ""

    def is_an_empty_network(self) -> bool:
        """Its namespace and both rules are there, and no process is in the namespace."""
        in_namespace = run("ip", "netns", "pids", self.id).out
        return Path("/run/netns", self.id).exists() and not in_namespace and len(self.rules()) == 2

    def kill_task(self) -> None:
        (TASKS / f"{self.id}.serve.scope/cgroup.kill").write_text("1")
        eventually(self.is_an_empty_network)


class Nomad:
    """A new cluster of one. `forwarding` is the host's ip_forward, which the first allocation inherits."""

    def __init__(self, forwarding: bool):
        home = Path(tempfile.mkdtemp(dir="/var/lib"))
        home.chmod(0o755)
        (home / "nomad.json").write_text(json.dumps({**CONFIG, "data_dir": str(home / "data")}))
        run("modprobe", "-a", "bridge", "br_netfilter")
        run("sysctl", f"net.ipv4.ip_forward={forwarding:d}")
        self._unit = f"nomad-{home.name}"
        # As in Nomad's own unit, tasks outlive the client.
        service = ("systemd-run", "--unit", self._unit, "-pKillMode=process")
        run(*service, "nomad", "agent", "-config", home / "nomad.json")
        defer(self._remove)
        eventually(lambda: [node for node in api("nodes") if node["Status"] == "ready"], 180)

    def stop(self) -> None:
        run("systemctl", "stop", self._unit)

    def _remove(self) -> None:
        # Only Nomad's cases run in this guest, so all of these are its own.
        for cgroup in (Path(f"/sys/fs/cgroup/system.slice/{self._unit}.service"), TASKS):
            if cgroup.exists():
                (cgroup / "cgroup.kill").write_text("1")
        eventually(lambda: sh(f"find {TASKS} -depth -name '*.scope' -delete"))
        sh("ip -all netns delete; iptables -t nat -F; iptables -t nat -X")
