"""A Kubernetes node as the kernel sees it, with no kubelet and no engine."""

import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench import kube_proxy
from rig.launchers import in_cgroup
from rig.shaped import CGROUPS
from rig.system import eventually, run, sh

BUNDLES = Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io")
SHIM = Path("/run/containerd/containerd-shim-runc-v2")
FIRST_HOST_PORT = 20_000
SOCKETS_PER_POD = 20
FLOWS_PER_ADDRESS = 10_000
SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1

PORTMAP_BASE = (
    ":CNI-HOSTPORT-DNAT -",
    ":CNI-HOSTPORT-SETMARK -",
    "-A CNI-HOSTPORT-SETMARK -j MARK --or-mark 0x2000",
    "-A POSTROUTING -m mark --mark 0x2000/0x2000 -j MASQUERADE",
    "-A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT",
    "-A OUTPUT -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT",
)


@dataclass(frozen=True)
class Size:
    pods: int
    host_ports: int
    rules: int
    flows: int


def pod_cgroup() -> Path:
    return CGROUPS / f"kubepods.slice/kubepods-pod{str(uuid.uuid4()).replace('-', '_')}.slice"


def sleeper(scope: Path, seconds: str, sockets: int = 0) -> "subprocess.Popen[bytes]":
    """A container's only process, in a new cgroup."""
    scope.mkdir(parents=True)
    held = [socket.socket().detach() for _ in range(sockets)]
    return subprocess.Popen(
        ["sleep", seconds],
        executable="/usr/bin/busybox",
        pass_fds=held,
        preexec_fn=lambda: (scope / "cgroup.procs").write_text("0"),
    )


def brief_container(seconds: int) -> None:
    scope = pod_cgroup() / f"cri-containerd-{secrets.token_hex(32)}.scope"
    scope.mkdir(parents=True)
    # It joins after the exec. A fork of this process would hold the webhook's port, as no real one does.
    run(*in_cgroup(scope), "sleep", seconds)
    scope.rmdir()
    scope.parent.rmdir()


class Pod:
    """A shim with two children, the sandbox and an app. They share a network namespace, and each has a cgroup
    and a bundle as containerd makes them."""

    def __init__(self, number: int):
        self.name, self.address = f"pod-{number}", f"10.244.{number // 250}.{number % 250 + 2}"
        self.port, self.protocol = FIRST_HOST_PORT + number, "udp" if number % 5 == 0 else "tcp"
        self.sandbox, self.app, self._cgroup = secrets.token_hex(32), secrets.token_hex(32), pod_cgroup()
        pod = {"io.kubernetes.cri.sandbox-name": self.name, "io.kubernetes.cri.sandbox-namespace": "bench"}
        for id, names in ((self.sandbox, pod), (self.app, pod | {"io.kubernetes.cri.container-name": "app"})):
            (BUNDLES / id).mkdir()
            (BUNDLES / id / "config.json").write_text(json.dumps({"annotations": names}))
        self._shim = subprocess.Popen(
            [SHIM, "infinity"], cwd=BUNDLES / self.sandbox, preexec_fn=self._start_containers
        )

    def _scope(self, id: str) -> Path:
        return self._cgroup / f"cri-containerd-{id}.scope"

    def _start_containers(self) -> None:
        """Runs in the process that is about to become the shim."""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps for it
        with open("/proc/self/ns/net") as host_network:
            os.unshare(os.CLONE_NEWNET)
            with socket.socket() as control:
                address = struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(self.address))
                fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16s24s", b"lo", bytes([IFF_UP])))
                fcntl.ioctl(control, SIOCSIFADDR, struct.pack("16s24s", b"lo:pod", address))
            for id, sockets in ((self.sandbox, 0), (self.app, SOCKETS_PER_POD)):
                (BUNDLES / id / "init.pid").write_text(str(sleeper(self._scope(id), "365d", sockets).pid))
            os.setns(host_network)

    def portmap_rules(self) -> Iterator[str]:
        chain, match = f"CNI-DN-{self.sandbox[:21]}", f"-p {self.protocol} --dport {self.port}"
        comment = f'-m comment --comment "dnat name: \\"pods\\" id: \\"{self.sandbox}\\""'
        yield f":{chain} -"
        ports = f"-m multiport --dports {self.port}"
        yield f"-A CNI-HOSTPORT-DNAT -p {self.protocol} {comment} {ports} -j {chain}"
        for source in ("10.244.0.0/16", "127.0.0.1"):
            yield f"-A {chain} -s {source} {match} -j CNI-HOSTPORT-SETMARK"
        yield f"-A {chain} {match} -j DNAT --to-destination {self.address}:80"

    def die(self) -> None:
        """Only its rules stay."""
        (self._cgroup / "cgroup.kill").write_text("1")
        eventually(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text())
        self._shim.kill()
        self._shim.wait()
        for id in (self.sandbox, self.app):
            self._scope(id).rmdir()
            shutil.rmtree(BUNDLES / id)
        self._cgroup.rmdir()


class Node:
    def __init__(self, size: Size, tool: str):
        self._tool = tool
        self._services = size.rules // kube_proxy.RULES_PER_SERVICE
        BUNDLES.mkdir(parents=True)
        SHIM.symlink_to("/usr/bin/sleep")
        sh("""
            modprobe nf_conntrack
            sysctl net.netfilter.nf_conntrack_max=1000000 net.netfilter.nf_conntrack_udp_timeout=100000
            ip link add nowhere up type dummy
            ip address add 198.18.0.1/16 dev nowhere
        """)
        # A NAT rule turns conntrack on. The flows come before the other rules, so as not to walk them.
        kube_proxy.restore([*kube_proxy.BASE, *PORTMAP_BASE], tool)
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            for flow in range(size.flows):
                host, port = divmod(flow, FLOWS_PER_ADDRESS)
                sender.sendto(b"", (f"198.18.1.{host + 1}", 40_000 + port))
        assert int(run("conntrack", "--count").out) >= size.flows

        self.pods = [Pod(number) for number in range(size.pods)]
        self.published = self.pods[: size.host_ports]
        rules = [rule for pod in self.published for rule in pod.portmap_rules()]
        kube_proxy.restore([*rules, *kube_proxy.services(self._services)], tool)

    def sync_services(self) -> None:
        """A Service is added."""
        self._services += 1
        kube_proxy.restore(kube_proxy.services(self._services, unchanged=self._services - 1), self._tool)
