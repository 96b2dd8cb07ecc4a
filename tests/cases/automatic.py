"""Automatic reclaim. The look-alikes of the other topics run with it switched on too."""

import shutil
import signal
from collections.abc import Callable
from functools import partial

from rig import bridged, net
from rig.agent import Agent
from rig.bridged import Bridged
from rig.catalog import BARE, OTHER_KERNELS, SYSTEMD, case
from rig.engines import Docker, web_server
from rig.shaped import Leaky, leak
from rig.system import Json, eventually, scratch, send_signal, throughout

AT_ONCE = ("--auto-reclaim-delay", "0s", "--interval", "1s")


def told(agent: Agent, port: int, outcome: str) -> Json:
    """Waits for the one call that tells of this outcome."""

    def calls() -> list[Json]:
        about = [call for call in agent.webhook.accepted if call["leak"]["port"] == port]
        return [call for call in about if call["reclaim"] and call["reclaim"]["outcome"] == outcome]

    (call,) = eventually(calls)
    return call


@case(BARE)
def it_acts_after_its_delay_and_not_while_paused() -> None:
    pause = scratch() / "paused"
    agent = Agent(
        "--auto-reclaim",
        "on",
        "--auto-reclaim-delay",
        "3s",
        env={"PORTLEAK_AUTO_RECLAIM_PAUSE_FILE": str(pause)},
    )
    leak(agent, 8000)
    assert net.holders(8000)
    call = told(agent, 8000, "done")
    assert call["status"] == "resolved" and "ended server" in call["reclaim"]["steps"][0]
    assert not net.is_taken(8000)
    assert agent.metric("portleak_auto_reclaims_total", kind="surviving_process", outcome="done") == 1
    assert "automatic reclaim has freed it" in " ".join(agent.text("history", 8000).out.split())

    pause.touch()
    leak(agent, 8001)
    assert "paused" in told(agent, 8001, "stopped")["reclaim"]["reason"]
    assert agent.metric("portleak_auto_reclaim_stopped", cause="paused") == 1 and net.holders(8001)
    pause.unlink()
    told(agent, 8001, "done")


@case(BARE)
def a_dry_run_and_a_leak_without_a_witness_change_nothing() -> None:
    bridged.bridge()
    unseen = Bridged(2)
    bridged.docker_iptables(unseen, 8002)
    unseen.remove()
    agent = Agent("--auto-reclaim", "dry-run,stale_forward=on", *AT_ONCE)
    leak(agent, 8003)
    assert "end server" in told(agent, 8003, "dry_run")["reclaim"]["steps"][0]
    assert "witness" in told(agent, 8002, "refused")["reclaim"]["reason"]
    throughout(lambda: len(agent.leaks()) == 2, 3)
    assert len(agent.webhook.accepted) == 4
    assert agent.json("reclaim", "--all", "--yes")["outcome"] == "done" and agent.finds_nothing()


@case(BARE)
def the_breaker_stays_open_over_a_restart() -> None:
    agent = Agent("--auto-reclaim", "on", "--auto-reclaim-delay", "3s")
    many = [Leaky(port) for port in range(8010, 8015)]
    for container in many:
        agent.knows(container.port, container.id)
    for container in many:
        container.die()
    assert "at once" in told(agent, 8014, "stopped")["reclaim"]["reason"]
    assert "FAIL  auto_reclaim" in agent.text("doctor", status=1).out
    agent.text("reclaim", "8010-8013", "--yes")
    agent.crash()
    agent.start()
    throughout(lambda: agent.metric("portleak_auto_reclaim_stopped", cause="many_leaks") == 1, 4)
    assert net.holders(8014)


@case(BARE)
def leaks_in_turn_trip_the_breaker_though_each_is_freed() -> None:
    agent = Agent("--auto-reclaim", "on", *AT_ONCE, env={"PORTLEAK_AUTO_RECLAIM_BREAKER": "3"})
    for port, outcome in ((8030, "done"), (8031, "done"), (8032, "stopped")):
        leak(agent, port)
        told(agent, port, outcome)
    assert agent.metric("portleak_auto_reclaim_stopped", cause="many_leaks") == 1 and net.holders(8032)


@case(BARE, wide=OTHER_KERNELS)
def a_deleted_rule_is_put_back_for_a_container_that_needs_it() -> None:
    """The container runs again at its old address, and nothing writes its rules anew."""
    bridged.bridge()
    agent, first = Agent("--auto-reclaim", "on", *AT_ONCE), Bridged(2)
    writers: dict[int, Callable[[Bridged, int], None]] = {
        8040: bridged.nerdctl,
        8041: partial(bridged.nerdctl, tool="iptables-legacy"),
        8042: bridged.portmap_nftables,
        8043: bridged.crio_nftables,
    }
    for port, write in writers.items():
        write(first, port)
        agent.knows(port, first.id)
    rules = bridged.ruleset()
    first.remove()
    for port in writers:
        told(agent, port, "done")
    assert not any(str(port) in rule for port in writers for rule in bridged.ruleset())

    # What was deleted is remembered over a restart.
    agent.stop()
    agent.start()
    again = Bridged(2, f"system.slice/docker-{first.id}.scope")
    for port in writers:
        assert "is alive and needs" in told(agent, port, "put_back")["reclaim"]["reason"]
        assert again.answers(port)
    assert bridged.ruleset() == rules
    assert agent.metric("portleak_auto_reclaim_stopped", cause="rule_was_needed") == 1


@case(wide=[SYSTEMD])
def a_container_that_docker_has_forgotten_waits_for_a_person() -> None:
    docker = Docker({"live-restore": True})
    agent = Agent("--auto-reclaim", "on", *AT_ONCE, grace=3, forward_grace=60)
    lost = docker.start("lost", web_server("lost", 8050), "--network", "host")
    agent.knows(8050, lost.id, "lost")
    docker.service("stop")
    shutil.rmtree(f"/var/lib/docker/containers/{lost.id}")
    docker.service("start")
    docker.forget(lost)
    assert "still runs" in told(agent, 8050, "refused")["reclaim"]["reason"]
    assert net.answer(8050) == "lost"
    assert agent.json("reclaim", 8050, "--yes")["outcome"] == "done"


@case(wide=[SYSTEMD])
def dockers_orphaned_proxy_is_freed_for_the_next_container() -> None:
    docker, agent = Docker(), Agent("--auto-reclaim", "on", *AT_ONCE, grace=10, forward_grace=60)
    web = docker.publish("web", 8020)
    agent.knows(8020, web.id, "web")
    send_signal(signal.SIGSTOP, *net.held_by(8020, "docker-proxy"))
    docker.crash_with(web)
    told(agent, 8020, "done")
    docker.publish("successor", 8020)
