"""The node. It joins the cluster once, and each case gets it Ready, with no pod and no agent."""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from rig import net
from rig.kubernetes import api, monitoring
from rig.kubernetes.engines import engine
from rig.processes import Process
from rig.system import attach, run, sh

NAME = "worker-1"
ADDRESS = "10.0.2.15"
API_SERVICE = "10.96.0.1"
LISTENERS = (8000, 514)
"""The ports of the node's own servers."""
PIDFD_GETFD = 438
CLIENT = f"--kubeconfig /job/kubeconfig --hostname-override {NAME}"
KUBE_PROXY = f"/job/bin/kube-proxy {CLIENT} --cluster-cidr 10.244.0.0/24 --conntrack-max-per-core 0"


def prepare() -> None:
    _join()
    attach(Path("/tmp/kubelet.log"))
    engine().reset_pod_network()
    api.patiently(lambda: api.is_ready(api.get(f"nodes/{NAME}")))


@functools.cache
def _join() -> None:
    sh(f"""
        modprobe -a virtio_net br_netfilter nf_conntrack overlay
        udevadm settle
        link=$(basename /sys/class/net/e*)
        ip address add {ADDRESS}/24 dev $link
        ip link set $link up
        ip route add default via 10.0.2.2
        sysctl net.ipv4.ip_forward=1
        # The Service of the API server has no endpoint here.
        iptables -t nat -I OUTPUT -p tcp -d {API_SERVICE} -j DNAT --to-destination {api.OUTSIDE}:{api.PORT}
    """)
    monitoring.receiver()
    for namespace in ("portleak", "shop"):
        api.call("POST", "namespaces", {"metadata": {"name": namespace}})
    addresses = [{"type": "InternalIP", "address": ADDRESS}, {"type": "ExternalIP", "address": "127.0.0.1"}]
    node = {
        "metadata": {"name": NAME, "labels": {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}},
        "spec": {"taints": [{"key": "dedicated", "value": "shop", "effect": "NoSchedule"}]},
        "status": {"addresses": addresses},
    }
    api.call("POST", "nodes", node)
    if api.facts()["dockershim"]:
        _admit_workloads()
    engine().set_up()
    start()
    _daemon("node-web", "busybox httpd -f -p 8000 -h /etc")
    _daemon("node-syslog", "socat -u UDP-RECV:514 /dev/null")


def _admit_workloads() -> None:
    """The agent needs hostPID, which this policy does not give."""
    rules = {name: {"rule": "RunAsAny"} for name in ("runAsUser", "seLinux", "supplementalGroups", "fsGroup")}
    spec = {"hostNetwork": True, "hostPorts": [{"min": 1, "max": 65535}], **rules}
    policy = {"metadata": {"name": "workloads"}, "spec": spec}
    api.call("POST", "/apis/policy/v1beta1/podsecuritypolicies", policy)


def _daemon(unit: str, command: str) -> None:
    log = f"--property=StandardOutput=append:/tmp/{unit}.log"
    run("systemd-run", "--quiet", "--collect", f"--unit={unit}", "--setenv=GOGC=400", log, *command.split())


def start(kubelet_flags: str = "") -> None:
    run("systemctl", "start", *engine().units)
    # "external" makes kubelet keep the addresses that the Node was given.
    flags = f"--port {api.facts()['kubelet_port']} --node-ip {ADDRESS} --cloud-provider external"
    flags += f" --housekeeping-interval 60s {engine().kubelet_flags} {kubelet_flags}"
    _daemon("kubelet", f"/job/bin/kubelet {CLIENT} {flags}")
    _daemon("kube-proxy", KUBE_PROXY)


def switch_proxy(mode: str) -> None:
    run("systemctl", "stop", "kube-proxy")
    run(*KUBE_PROXY.split(), "--cleanup", status=None, seconds=600)
    _daemon("kube-proxy", f"{KUBE_PROXY} --proxy-mode {mode} --nodeport-addresses 0.0.0.0/0")


def stop() -> None:
    """Kubernetes and the engine, once the last container has gone."""
    api.patiently(lambda: not engine().containers())
    run("systemctl", "stop", "kubelet", "kube-proxy")
    run("systemctl", "stop", *engine().units)


def answer(port: int) -> str | None:
    return net.answer(port, ADDRESS)


def is_free(port: int) -> bool:
    return not net.dnat_rules(port) and not run("ss", "-Htln", f"sport = :{port}").out


def drop_jump(port: int) -> None:
    """portmap's rule that leads to this port's chain."""
    rules = net.nat_rules("CNI-HOSTPORT-DNAT")  # the first line makes the chain
    (number,) = [number for number, rule in enumerate(rules) if f"--dports {port} " in rule]
    run("iptables", "-t", "nat", "-D", "CNI-HOSTPORT-DNAT", number)


def take_listener(port: int) -> Process:
    """A process of the node gets a copy of the socket that listens there, and keeps it."""
    pid, fd = re.findall(r"pid=(\d+),fd=(\d+)", run("ss", "-Htlnp", f"sport = :{port}").out)[0]
    keeper = Process(lambda: ctypes.CDLL(None).syscall(PIDFD_GETFD, os.pidfd_open(int(pid)), int(fd), 0))
    assert keeper.pid in net.holders(port)
    return keeper


@contextlib.contextmanager
def one_without_agent() -> Iterator[str]:
    """A second Node. The image lacks its architecture."""
    labels = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "riscv64"}
    api.call("POST", "nodes", {"metadata": {"name": "mainframe", "labels": labels}})
    yield "mainframe"
    api.call("DELETE", "nodes/mainframe")
