"""containerd in the places where Kubernetes distributions keep its socket."""

import signal
from pathlib import Path

from rig import net
from rig.agent import Agent, Cli
from rig.catalog import SYSTEMD, case
from rig.containerd import Task
from rig.engines import web_server
from rig.system import Background, defer, eventually, run, scratch, send_signal, sh

K3S = "/run/k3s/containerd/containerd.sock"
MICROK8S = "/var/snap/microk8s/common/run/containerd.sock"
K0S = "/run/k0s/containerd.sock"
NAMED_BY_FLAG = "/srv/own/containerd.sock"


@case(wide=[SYSTEMD], seconds=600)
def four_containerds_share_a_node() -> None:
    agent = Agent("--engine", f"containerd={NAMED_BY_FLAG}", grace=5, forward_grace=5)
    tasks = {}
    for port, address in enumerate((K3S, MICROK8S, K0S, NAMED_BY_FLAG), 8800):
        home, name = scratch(), f"web{port}"
        (home / "config.toml").write_text('version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n')
        Background(
            "containerd", "-c", home / "config.toml", "-a", address, "--root", home / "root", "--state", home
        )
        eventually(Path(address).exists)
        tasks[port] = Task(name, web_server(name, port), "--net-host", namespace="apps", address=address)
    for port, task in tasks.items():
        agent.knows(port, task.container.id, task.container.name)
        assert net.answer(port) == task.container.name
    agent.stays_quiet()


@case(wide=[SYSTEMD], seconds=600)
def containerd_forgets_a_container() -> None:
    """Its database is lost. It deletes the bundle when it comes back, and leaves the shim running."""
    task = Task("lost", web_server("lost", 8810), "--net-host")
    (server,) = eventually(lambda: net.held_by(8810, "httpd"))
    assert Cli().finds_nothing()
    task.forget()
    defer(send_signal, signal.SIGKILL, server)
    sh(
        """systemctl stop containerd
           rm -r /var/lib/containerd/io.containerd.metadata.*
           systemctl start containerd"""
    )
    assert not run("ctr", "containers", "ls", "-q").out and net.answer(8810) == "lost"
    leak = Cli().only_leak()
    assert (leak["kind"], leak["port"], leak["owner"]["id"]) == ("surviving_process", 8810, task.container.id)
