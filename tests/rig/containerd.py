"""Real containerd and CNI plugins, called as a runtime such as nerdctl calls them."""

import json
import secrets
from collections.abc import Sequence
from pathlib import Path

from rig.engines import Container, web_server
from rig.system import Json, defer, run, scratch

SOCKET = "/run/containerd/containerd.sock"

HOST_PROGRAMS = ("--mount", "type=bind,src=/usr,dst=/usr,options=rbind:ro")
"""Lends a task the guest's /usr. Its script has to begin with `ln -s usr/lib usr/lib64 /`."""


class Task:
    """A containerd container."""

    def __init__(
        self, name: str, script: str, *flags: str, namespace: str = "default", address: str = "", id: str = ""
    ):
        self.container = Container(id or secrets.token_hex(32), name)
        self.root = scratch()
        self._ctr = ("ctr", "--namespace", namespace, "--address", address or SOCKET)
        if not address:
            run("systemctl", "start", "containerd")
        run("tar", "-C", self.root, "-xf", "/opt/busybox.tar")
        options = ("-d", "--null-io", "--label", f"nerdctl/name={name}", *flags, "--rootfs")
        run(*self._ctr, "run", *options, self.root, self.container.id, "/bin/sh", "-c", script)
        self._exists = True
        defer(self.remove)

    def kill(self) -> None:
        """containerd goes on listing it, as stopped."""
        run(*self._ctr, "tasks", "kill", "--signal", "KILL", self.container.id)

    def forget(self) -> None:
        """It need not be removed when the case ends."""
        self._exists = False

    def remove(self) -> None:
        if self._exists:
            self._exists = False
            run(*self._ctr, "tasks", "rm", "-f", self.container.id)
            run(*self._ctr, "containers", "rm", self.container.id)


class Pod:
    """A task on a CNI bridge, with host `port` mapped to its port 80 by the portmap plugin."""

    def __init__(
        self,
        name: str,
        port: int,
        protocol: str = "tcp",
        script: str = "",
        flags: Sequence[str] = (),
        label: str = "",
        namespace: str = "default",
        conditions: Sequence[str] = (),
    ):
        self._conditions = conditions
        self._netns = f"/run/netns/{name}"
        self._mappings = [{"hostPort": port, "containerPort": 80, "protocol": protocol}]
        run("ip", "netns", "add", name)
        flags = (*flags, "--with-ns", f"network:{self._netns}")
        self.task = Task(label or name, script or web_server(name), *flags, namespace=namespace)
        self.container = self.task.container
        self._attachment = json.loads(self._bridge("ADD"))
        self.address: str = self._attachment["ips"][0]["address"].partition("/")[0]
        self._portmap("ADD", self._mappings)
        self._plugged = True
        defer(self.remove)

    def remove(self, forget_mappings: bool = False) -> None:
        """Tears it down. A runtime that has lost the mappings makes portmap succeed and delete nothing."""
        self.task.remove()
        self._portmap("DEL", [] if forget_mappings else self._mappings)
        if self._plugged:
            self._plugged = False
            self._bridge("DEL")
            run("ip", "netns", "del", Path(self._netns).name)

    def _bridge(self, verb: str) -> str:
        addresses = {"type": "host-local", "subnet": "10.22.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
        return self._call(verb, "bridge", bridge="cni0", isGateway=True, ipam=addresses)

    def _portmap(self, verb: str, mappings: Json) -> None:
        config = {"runtimeConfig": {"portMappings": mappings}, "conditionsV4": self._conditions}
        self._call(verb, "portmap", prevResult=self._attachment, **config)

    def _call(self, verb: str, plugin: str, **config: Json) -> str:
        env = {
            "CNI_COMMAND": verb,
            "CNI_CONTAINERID": self.container.id,
            "CNI_NETNS": self._netns,
            "CNI_IFNAME": "eth0",
            "CNI_PATH": "/usr/lib/cni",
        }
        request = {"cniVersion": "1.0.0", "name": "pods", "type": plugin, **config}
        return run(f"/usr/lib/cni/{plugin}", stdin=json.dumps(request), env=env).out
