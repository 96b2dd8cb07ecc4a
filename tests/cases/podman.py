"""Real Podman, which has no daemon: conmon, pasta or rootlessport holds each port."""

import secrets
import signal
from typing import Literal

from rig import net
from rig.agent import Agent, Cli
from rig.catalog import BARE, SYSTEMD, case
from rig.engines import Container, Docker, Podman, RootlessPodman, web_server
from rig.judge import Leak, engine_agent, is_no_leak, socket_agent
from rig.system import Background, defer, eventually, has_exited, run, scratch, send_signal, succeeds


def init_and_conmon(podman: Podman, container: Container) -> list[int]:
    return [int(pid) for pid in podman.inspect(container, ".State.Pid}} {{.State.ConmonPid").split()]


def netavark_forwards(port: int) -> bool:
    return f"dport {port} dnat" in run("nft", "list", "table", "inet", "netavark").out


@case(SYSTEMD)
def podman_conmon_stopped() -> None:
    """conmon is wedged when its container dies. The init stays a zombie, and Podman still says Up."""
    podman, agent = Podman(), socket_agent()
    billing = podman.publish("billing", 8201)
    agent.knows(8201, billing.id, "billing")
    init, conmon = init_and_conmon(podman, billing)
    send_signal(signal.SIGSTOP, conmon)
    send_signal(signal.SIGKILL, init)

    leak = Leak(agent, "orphaned_proxy", 8201, billing, lambda: net.held_by(8201, "conmon"))
    found = leak.is_found(cold="owner")
    assert found["owner"]["runtime"] == "podman"
    assert {claim["type"] for claim in found["claims"]} == {"socket", "forward"}
    send_signal(signal.SIGCONT, conmon)
    leak.clears()


@case(wide=(SYSTEMD,))
def podman_conmon_killed() -> None:
    """Podman's clean-up never runs. Its neighbour's rule is in the same netavark chain, and has to stay."""
    podman = Podman()
    orders = podman.publish("orders", 8202)
    podman.publish("neighbour", 8209)
    agent = engine_agent()
    agent.knows(8202, orders.id, "orders")
    send_signal(signal.SIGKILL, *reversed(init_and_conmon(podman, orders)))

    leak = Leak(agent, "stale_forward", 8202, orders, lambda: netavark_forwards(8202))
    leak.is_found()
    assert not net.holders(8202)
    leak.is_reclaimed()
    assert net.answer(8209) == "neighbour"
    agent.stop()


def published_range(podman: Podman, agent: Agent) -> Container:
    """netavark gives each of the 50 ports a rule, and conmon holds a socket for each."""
    media = podman.start("media", web_server("media", 10025), "-p", "10000-10049:10000-10049")
    eventually(lambda: net.answer(10025) == "media")
    agent.knows(10025, media.id, "media")
    claims = [claim for claim in agent.json("ports")["ports"] if (claim["owner"] or {}).get("id") == media.id]
    assert {(claim["port"], claim["state"]) for claim in claims} == {
        (port, "healthy") for port in range(10000, 10050)
    }
    assert not agent.webhook.accepted
    return media


def range_is_announced(agent: Agent, status: str, kind: str) -> None:
    call = agent.webhook.wait_for(status, 10000)
    assert call["others"] == 49, agent.webhook.history()
    assert (call["leak"]["kind"], call["leak"]["range"]) == (kind, {"first": 10000, "last": 10049})
    assert call["leak"]["owner"]["name"] == "media"


@case(wide=[SYSTEMD])
def podman_range_with_conmon_stopped() -> None:
    podman, agent = Podman(), socket_agent()
    init, conmon = init_and_conmon(podman, published_range(podman, agent))
    send_signal(signal.SIGSTOP, conmon)
    send_signal(signal.SIGKILL, init)
    range_is_announced(agent, "firing", "orphaned_proxy")
    assert agent.metric("portleak_leaks") == 50
    send_signal(signal.SIGCONT, conmon)
    eventually(agent.finds_nothing)
    agent.webhook.wait_for("resolved", 10000)
    assert agent.webhook.history() == [("firing", 10000), ("resolved", 10000)]


@case(wide=[SYSTEMD])
def podman_range_with_conmon_killed() -> None:
    podman, agent = Podman(), Agent("--interval", "5s", grace=3, forward_grace=20)
    send_signal(signal.SIGKILL, *reversed(init_and_conmon(podman, published_range(podman, agent))))
    range_is_announced(agent, "firing", "stale_forward")
    assert agent.metric("portleak_leaks") == 50
    (fix,) = agent.leaks()[0]["remedy"]["commands"]
    run(*fix.split(), *agent.settings)
    assert not any(map(netavark_forwards, (10000, 10025, 10049)))
    range_is_announced(agent, "resolved", "stale_forward")
    assert agent.webhook.history() == [("firing", 10000), ("resolved", 10000)]
    agent.stop()


def rootless_helper_is_wedged(
    name: str, port: int, helper: str, cold: Literal["owner", "port"], *flags: str
) -> None:
    podman, agent = RootlessPodman(), socket_agent()
    container = podman.publish(name, port, *flags)
    agent.knows(port, container.id, name)
    helpers = net.held_by(port, helper)
    defer(send_signal, signal.SIGKILL, *helpers)
    send_signal(signal.SIGSTOP, *helpers)
    podman.remove(container)

    leak = Leak(agent, "orphaned_proxy", port, container, lambda: net.held_by(port, helper))
    leak.is_found(cold)
    leak.is_reclaimed()
    assert all(map(has_exited, helpers))


@case(SYSTEMD)
def podman_pasta_stopped() -> None:
    rootless_helper_is_wedged("journal", 8203, "pas", "port")


@case(wide=[SYSTEMD])
def podman_rootlessport_stopped() -> None:
    rootless_helper_is_wedged("diary", 8210, "rootlessport", "port", "--network", "slirp4netns")


@case(SYSTEMD)
def podman_rootlessport_on_a_bridge_stopped() -> None:
    rootless_helper_is_wedged("notes", 8213, "rootlessport", "owner", "--network", "bridge")


@case(BARE)
def rootlessport_whose_main_thread_stayed_in_the_containers_network() -> None:
    """Go's scheduler decides whether the real one does, so this one is a stand-in."""
    container_id = secrets.token_hex(32)
    program = f"""
import os, signal, socket
pipe, port, control = os.pipe(), socket.create_server(("", 8214)), socket.socket(socket.AF_UNIX)
control.bind("{scratch()}/{container_id}")
control.listen()
os.unshare(os.CLONE_NEWNET)
print("ready", flush=True)
signal.pause()
"""
    helper = Background("bash", "-c", 'exec -a rootlessport python3 -c "$0"', program)
    eventually(lambda: "ready" in helper.output)
    (leak,) = Cli().leaks()
    assert (leak["port"], leak["kind"], leak["owner"]["id"]) == (8214, "orphaned_proxy", container_id)


@case(SYSTEMD)
def ok_podman_healthy() -> None:
    """The commands that bound the ports have exited, and no engine runs."""
    podman, rootless = Podman(), RootlessPodman()
    run("systemctl", "start", "podman.socket")
    defer(run, "systemctl", "stop", "podman.socket")
    manual, notes = podman.publish("manual", 8206), rootless.publish("notes", 8207)
    agent = Agent()
    assert net.held_by(8206, "conmon") and net.held_by(8207, "pas")
    assert not succeeds("pgrep", "-f", "^podman run")
    is_no_leak(agent, 8206, lambda: (net.answer(8206), net.answer(8207)) == ("manual", "notes"))
    agent.knows(8206, manual.id, "manual")
    agent.knows(8207, notes.id, "notes")
    assert not agent.json("scan")["blind_spots"]
    assert not run("systemctl", "show", "-PInvocationID", "podman.service").out.strip(), "looking started it"


@case(wide=[SYSTEMD])
def two_engines_at_once() -> None:
    """Neither engine knows the other's container, which proves nothing. Then one of each dies."""
    docker, podman, agent = Docker(), Podman(), socket_agent()
    left, right = docker.publish("left", 8211), podman.publish("right", 8212)
    agent.knows(8211, left.id, "left")
    agent.knows(8212, right.id, "right")
    agent.stays_quiet(seconds=5)

    left_init, (right_init, conmon) = docker.init_pid(left), init_and_conmon(podman, right)
    docker.freeze()
    send_signal(signal.SIGSTOP, conmon)
    send_signal(signal.SIGKILL, left_init, right_init)
    for port, owner in ((8211, ("left", "docker")), (8212, ("right", "podman"))):
        blamed = agent.webhook.wait_for("firing", port)["leak"]["owner"]
        assert (blamed["name"], blamed["runtime"]) == owner
    docker.thaw()
    send_signal(signal.SIGCONT, conmon)
    eventually(agent.finds_nothing)
    assert agent.metric("portleak_leaks_detected_total") == 2
