"""Hosts that are not set up as Debian is."""

import os
import re
import signal
from pathlib import Path

from rig import bridged, net
from rig.agent import HTTP_PORT, Agent, Cli
from rig.bridged import Bridged
from rig.catalog import BARE, OTHER_KERNELS, SYSTEMD, Guest, case, with_probes_elsewhere
from rig.containerd import Task
from rig.engines import Engine, web_server
from rig.judge import reclaim_refuses
from rig.metrics import Metrics
from rig.processes import Process
from rig.shaped import Leaky, leak
from rig.system import Background, defer, eventually, has_exited, run, scratch, send_signal, sh, succeeds
from rig.unit import start_unit
from rig.webhook import Receiver


def own_pid_namespace(program: str) -> int:
    """Starts a program under an init of its own, and returns that init's pid."""
    namespaces = ("unshare", "--pid", "--kill-child", "--mount-proc")
    parent = Background(*namespaces, "bash", "-c", f"{program} & while :; do sleep 1000; done")
    init = int(eventually(Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text))
    eventually(Path(f"/proc/{init}/task/{init}/children").read_text)
    defer(eventually, lambda: has_exited(init))
    defer(parent.kill)
    return init


class Distribution:
    """dockerd in a PID namespace of its own, on the machine's network, as under WSL 2 and Talos."""

    def __init__(self) -> None:
        home = scratch()
        (home / "daemon.json").write_text('{"exec-opts": ["native.cgroupdriver=cgroupfs"]}')
        run("systemctl", "stop", "docker.socket", "docker", "containerd")
        defer(sh, "rm -rf /var/lib/distribution; ip link del docker0; nft flush ruleset")
        dockerd = f"dockerd --config-file {home}/daemon.json --data-root /var/lib/distribution"
        dockerd += f" --exec-root {home}/docker --pidfile {home}/docker.pid -H unix://{home}/docker.sock"
        self.init = own_pid_namespace(dockerd)
        command = ("docker", "-H", f"unix://{home}/docker.sock")
        eventually(lambda: succeeds(*command, "version"), 180)
        self.docker = Engine(*command, has_own_store=True)


class CliInside(Cli):
    init: int

    def argv(self, command: str, *args: object) -> list[str]:
        # To enter the PID namespace nsenter forks, and would then keep a signal from the agent.
        namespaces = ["--mount"] if command == "run" else ["--mount", "--pid"]
        return ["nsenter", "--target", str(self.init), *namespaces, *super().argv(command, *args)]


class AgentInside(CliInside, Agent):
    def start(self, wait: bool = True) -> None:
        with open(f"/proc/{self.init}/ns/pid") as inner, open("/proc/self/ns/pid") as own:
            os.setns(inner)
            try:
                super().start(wait)
            finally:
                os.setns(own)


@case(SYSTEMD)
def a_node_with_a_pid_namespace_of_its_own() -> None:
    """Its own leak is found and freed. What belongs to the rest of the machine is unknown, and left alone."""
    bridged.bridge()
    neighbour = Bridged(2)
    like_dockers = Path("/run/docker/netns", neighbour.id[:12])
    sh(f"install -D /dev/null {like_dockers}; mount --bind /proc/{neighbour.pid}/ns/net {like_dockers}")
    defer(sh, f"umount {like_dockers}; rm {like_dockers}")
    distribution = Distribution()
    CliInside.init = distribution.init
    agent = AgentInside("--interval", "5s", grace=3, forward_grace=5)
    bridged.docker_iptables(neighbour, 8001)
    Process(lambda: net.listener(8002))
    Leaky(8003).die()

    web = distribution.docker.publish("web", 8080)
    agent.knows(8080, web.id, "web")
    assert "only those of this PID namespace" in " ".join(agent.text("doctor", status=None).out.split())
    for port in (8001, 8002, 8003):
        eventually(lambda: {claim["state"] for claim in agent.claims(port)} == {"unknown"})  # noqa: B023
        reclaim_refuses(agent, port)
    assert neighbour.answers(8001)

    proxies = net.held_by(8080, "docker-proxy")
    server, dockerd = (int(run("pgrep", "-nx", name).out) for name in ("httpd", "dockerd"))
    send_signal(signal.SIGSTOP, *proxies)
    send_signal(signal.SIGKILL, dockerd, server)
    distribution.docker.forget(web)
    found = agent.webhook.wait_for("firing", 8080)["leak"]
    assert (found["kind"], found["owner"]["name"]) == ("orphaned_proxy", "web")
    assert CliInside().only_leak()["port"] == 8080
    assert agent.json("reclaim", 8080, "--yes")["outcome"] == "done"
    assert not net.holders(8080) and not net.dnat_rules(8080)
    agent.webhook.wait_for("resolved", 8080)
    assert agent.webhook.history() == [("firing", 8080), ("resolved", 8080)]


@case(BARE, wide=(*OTHER_KERNELS, *with_probes_elsewhere(BARE)))
def the_probes_give_the_pids_of_the_agents_namespace() -> None:
    daemon = scratch() / "containerd"
    daemon.symlink_to("/usr/bin/sleep")
    CliInside.init = own_pid_namespace(f"{daemon} 1d")
    agent = AgentInside()
    assert agent.metrics().sources_down() <= {"probe_failed_binds"}
    # One level further down, as a container's process is.
    inside = ("nsenter", "--target", CliInside.init, "--pid", "unshare", "--pid", "--kill-child")
    Background(*inside, "busybox", "httpd", "-f", "-p", 8000)
    (server,) = eventually(lambda: net.holders(8000))
    pids = re.findall(r"NSpid:(.*)", Path(f"/proc/{server}/status").read_text())[0].split()
    (claim,) = eventually(lambda: agent.claims(8000))
    assert len(pids) == 3 and claim["holders"][0]["pid"] == int(pids[1])


@case(Guest(init="bare", extra="lockdown"))
def under_lockdown_the_agent_polls_and_pages_nobody() -> None:
    webhook = Receiver()

    def check(port: int) -> None:
        agent = Agent("--interval", "1s", webhook=webhook)
        metrics = agent.metrics()
        unsupported = {labels["source"] for labels, _ in metrics.series("portleak_source_unsupported")}
        assert {"probe_bind", "probe_drops", "iterator"} <= unsupported == metrics.sources_down()
        said = agent.text("doctor", status=1).out
        assert said.startswith("Nothing is broken") and "lockdown=confidentiality" in said, said
        leak(agent, port).server.kill()
        agent.stop()

    check(8000)
    run("mount", "-t", "securityfs", "none", "/sys/kernel/security")
    defer(run, "umount", "/sys/kernel/security")
    assert "[confidentiality]" in Path("/sys/kernel/security/lockdown").read_text()
    check(8001)


@case(SYSTEMD)
def the_unit_works_under_an_old_systemd() -> None:
    """That does not know the newest capabilities by name, and has no set with the newest system calls."""
    unit = Path("/job/deploy/systemd/portleak.service").read_text()
    unit = re.sub(r"CAP_(BPF|PERFMON|CHECKPOINT_RESTORE)\b", "CAP_UNKNOWN", unit)
    without = "\nSystemCallFilter=~pidfd_open pidfd_send_signal openat2\nSystemCallFilter="
    unit = unit.replace("=@system-service ", f"=@system-service{without}")
    defer(sh, "rm -r /etc/portleak /etc/systemd/system/portleak.service /run/portleak /var/lib/portleak")
    Path("/etc/systemd/system/portleak.service").write_text(unit)
    Path("/etc/portleak").mkdir()
    settings = 'grace = "1s"\nauto_reclaim = "on"\nauto_reclaim_delay = "0s"\n'
    Path("/etc/portleak/config.toml").write_text(settings)
    run("systemctl", "daemon-reload")
    defer(run, "systemctl", "stop", "portleak")
    start_unit()
    eventually(lambda: not Metrics(net.get(HTTP_PORT, "/metrics")[1]).sources_down())
    container = Leaky(8000)
    eventually(lambda: container.id[:12] in run("portleak", "ports", 8000).out)
    container.die()
    eventually(lambda: not net.holders(8000))


@case(wide=[SYSTEMD])
def containerd_with_its_two_sockets_apart() -> None:
    home = scratch()
    (home / "config.toml").write_text(f"""
        version = 2
        root = "{home}/root"
        state = "{home}/state"
        disabled_plugins = ["io.containerd.grpc.v1.cri"]
        grpc.address = "{home}/api.sock"
        ttrpc.address = "{home}/state/containerd.sock.ttrpc"
    """)
    (home / "state").mkdir()
    agent = Agent()
    Background("containerd", "--config", home / "config.toml")
    eventually(lambda: succeeds("ctr", "--address", home / "api.sock", "version"))
    task = Task("web", web_server("web", 8080), "--net-host", address=f"{home}/api.sock")
    agent.knows(8080, task.container.id, "web")
    assert f"{home}/api.sock" in agent.text("doctor", status=None).out
