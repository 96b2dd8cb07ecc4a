"""containerd in the places where Kubernetes distributions keep its socket."""

from pathlib import Path

from rig import net
from rig.agent import Agent
from rig.catalog import SYSTEMD, case
from rig.containerd import Task
from rig.engines import web_server
from rig.system import Background, eventually, scratch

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
