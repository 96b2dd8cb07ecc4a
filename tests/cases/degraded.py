"""Hooks that do not attach, and what `doctor` and `portleak_source_up` say of them."""

import socket

from rig import net
from rig.agent import HTTP_PORT, Agent, Cli
from rig.catalog import BARE, OTHER_KERNELS, SYSTEMD, case
from rig.engines import Docker
from rig.launchers import AS_USER, WITHOUT_BPF
from rig.processes import Process
from rig.shaped import Leaky, leak
from rig.system import eventually, run
from rig.webhook import Receiver

SOURCE_OF_HOOK = {
    "bind": "probe_bind",
    "listen": "probe_listen",
    "release": "probe_release",
    "exit": "probe_exit",
    "cgroup": "probe_cgroup",
    "iterator": "iterator",
}


def failing_checks(cli: Cli) -> str:
    """The names and details of what `doctor` finds wrong. Each comes with a fix."""
    failing = [check for check in cli.json("doctor", status=1)["checks"] if not check["ok"]]
    assert failing and all(check["fix"] for check in failing)
    return "\n".join(f"{check['name']}: {check['detail']}" for check in failing)


def finds_and_clears_a_leak(agent: Agent, port: int) -> None:
    leak(agent, port).server.kill()
    agent.webhook.wait_for("resolved", port)


@case(SYSTEMD)
def doctor_on_a_healthy_host() -> None:
    Docker()
    for cli in (Cli(), Agent()):
        names = " ".join(check["name"] for check in cli.json("doctor")["checks"]).lower()
        subjects = (
            "kernel",
            "btf",
            "bind",
            "listen",
            "release",
            "exit",
            "cgroup",
            "capabilit",
            "nat",
            "docker",
        )
        assert all(subject in names for subject in subjects), names
    assert "root" in run(*AS_USER, *Cli().argv("doctor"), status=1).out


@case(BARE)
def each_hook_fails_in_turn() -> None:
    receiver = Receiver()
    for port, (hook, source) in enumerate(SOURCE_OF_HOOK.items(), 8000):
        agent = Agent("--disable-hooks", hook, "--interval", "1s", webhook=receiver)
        assert agent.metrics().sources_down() == {source, *(["probe_failed_binds"] if hook == "bind" else [])}
        assert hook in failing_checks(agent)
        finds_and_clears_a_leak(agent, port)
        agent.stop()
    assert len(receiver.accepted) == 2 * len(SOURCE_OF_HOOK)


@case(BARE, wide=OTHER_KERNELS)
def without_fentry_events_stay_live() -> None:
    """As on arm64 before Linux 6.4. Only failed binds go unseen."""
    agent = Agent("--disable-hooks", "fentry", "--interval", "1h")
    assert agent.metrics().sources_down() == {"probe_failed_binds"}
    assert "failed" in failing_checks(agent)
    watch = agent.watch()
    server = Process(lambda: [net.listener(8001), net.bound(8002, "::1", "udp")])
    server.kill()
    for event, port in (("bind", 8001), ("listen", 8001), ("bind", 8002)):
        watch.wait_for(event=event, port=port, pid=server.pid)
    watch.wait_for(event="exit", pid=server.pid)

    container = Leaky(8000)
    container.die()
    agent.webhook.wait_for("firing", 8000, seconds=30)
    container.server.kill()
    agent.webhook.wait_for("resolved", 8000, seconds=30)


@case(BARE, wide=OTHER_KERNELS)
def without_ebpf_the_agent_polls() -> None:
    agent = Agent("--interval", "1s", launcher=WITHOUT_BPF)
    assert agent.metrics().sources_down() >= set(SOURCE_OF_HOOK.values())
    assert "poll" in agent.log
    assert "bind" in failing_checks(agent)
    finds_and_clears_a_leak(agent, 8000)


@case(BARE)
def doctor_says_whether_an_agent_runs_also_as_it_starts() -> None:
    agent = Agent(start=False)
    assert agent.text("doctor").out.startswith("No agent runs")
    agent.start(wait=False)
    # The metrics port is bound before the probes are loaded.
    eventually(lambda: socket.create_connection(("127.0.0.1", HTTP_PORT))).close()
    said = agent.text("doctor").out
    assert said.startswith("All is well") and "it runs" in said, said
