"""A start takes as long as it takes. What the engine has set up for it meanwhile is no leak."""

import contextlib
from collections.abc import Callable

from rig import alarmist, gates, net
from rig.agent import Agent, Cli
from rig.catalog import SYSTEMD, case
from rig.engines import Container, Docker, Podman, RootlessPodman, web_server
from rig.gates import Gate
from rig.judge import is_no_leak, reclaim_refuses
from rig.system import defer, eventually, run, scratch, succeeds, throughout

DOCKER_BRIDGE = "172.17.0.1"
"""A client that dials this address depends on the rule, not on the proxy."""
PAST_THE_GRACES = 10


def hasty_agent(pause_file: object = "/etc/portleak/paused") -> Agent:
    env = {"PORTLEAK_AUTO_RECLAIM_PAUSE_FILE": str(pause_file)}
    return Agent("--interval", "2s", grace=3, forward_grace=4, env=env)


def has_shim(container: Container) -> bool:
    return succeeds("pgrep", "-f", f"containerd-shim.*{container.id}")


def is_told_as_starting(agent: Agent, port: int) -> None:
    story = agent.text("why", port, status=None).out
    assert "starting" in story and "since" in story, story


def is_starting(
    agent: Agent, port: int, is_set_up: Callable[[], object], seconds: float = PAST_THE_GRACES
) -> None:
    assert is_set_up(), "the engine has set up less by this point than the case expects"
    agent.stays_quiet(seconds)
    assert not Cli().leaks()
    is_told_as_starting(agent, port)
    reclaim_refuses(agent, port)
    assert is_set_up(), "something was taken from a container that is starting"
    alarmist.spares(agent, port, is_set_up)


def has_started(agent: Agent, port: int, container: Container, host: str) -> None:
    is_no_leak(agent, port, lambda: net.answer(port, host) == container.name)
    agent.knows(port, container.id, container.name)


def has_rule_and_proxy(port: int) -> bool:
    return bool(net.dnat_rules(port) and net.held_by(port, "docker-proxy"))


def start_under_a_slow_runtime(port: int, seconds: float) -> None:
    gate = Gate()
    flags = gate.in_runtime()
    docker, agent = Docker(gates.WITH_RUNTIME), hasty_agent()
    shop = docker.create("shop", web_server("shop"), "-p", f"{port}:80", *flags)
    with gate.holds(docker, "start", "shop"):
        assert has_shim(shop)
        is_starting(agent, port, lambda: has_rule_and_proxy(port), seconds)
    has_started(agent, port, shop, DOCKER_BRIDGE)


@case(wide=[SYSTEMD])
def ok_docker_slow_runtime() -> None:
    start_under_a_slow_runtime(8550, PAST_THE_GRACES)


@case(wide=[SYSTEMD], seconds=600)
def ok_docker_start_of_minutes() -> None:
    """It outlasts two of any allowance of a minute."""
    start_under_a_slow_runtime(8551, 135)


@case(wide=[SYSTEMD])
def ok_docker_slow_volume() -> None:
    """The network is set up and there is no shim yet, so no process stands for the container."""
    gate, docker = Gate(), Docker()
    shop = docker.create("shop", web_server("shop"), "-p", "8552:80", *gate.in_volume(docker))
    defer(docker.remove, shop)
    agent = hasty_agent()
    with gate.holds(docker, "start", "shop"):
        assert not has_shim(shop)
        is_starting(agent, 8552, lambda: has_rule_and_proxy(8552))
    has_started(agent, 8552, shop, DOCKER_BRIDGE)


@case(wide=[SYSTEMD])
def ok_docker_start_reuses_a_stale_rule() -> None:
    """Docker writes no rule where it finds the same one. Automatic reclaim falls due during the start."""
    gate, pause = Gate(), scratch() / "paused"
    flags = gate.in_runtime()
    docker = Docker({**gates.WITH_RUNTIME, "userland-proxy": False})
    shop = docker.publish("shop", 8553, *flags)
    pause.touch()
    agent = hasty_agent(pause)
    agent.knows(8553, shop.id, "shop")
    (rule,) = net.dnat_rules(8553)

    with contextlib.ExitStack() as start:
        with alarmist.paused("until the start the rule is a real leak, which the case needs"):
            docker("stop", "-t", 0, "shop")
            run("iptables", "-t", "nat", *rule.split())
            eventually(lambda: [leak["kind"] for leak in agent.leaks()] == ["stale_forward"])
            start.enter_context(gate.holds(docker, "start", "shop"))
        assert net.dnat_rules(8553) == [rule]
        pause.unlink()
        throughout(lambda: net.dnat_rules(8553) == [rule], PAST_THE_GRACES)
        eventually(agent.finds_nothing)
        is_told_as_starting(agent, 8553)
        reclaim_refuses(agent, 8553)
        alarmist.spares(agent, 8553, lambda: net.dnat_rules(8553) == [rule])

    eventually(lambda: net.answer(8553, DOCKER_BRIDGE) == "shop")
    agent.knows(8553, shop.id, "shop")
    alarmist.spares(agent, 8553, lambda: net.answer(8553, DOCKER_BRIDGE) == "shop")


@case(wide=[SYSTEMD])
def ok_podman_slow_hook_on_restart() -> None:
    """The agent has seen the first run die, and the second run's rule has the same id and address."""
    gate = Gate()
    podman = Podman(*gate.in_hook())
    podman.network("net10", "10.78.10.0/24", "--disable-dns")
    library = podman.publish("library", 8510, "--network", "net10", "--ip", "10.78.10.10")
    agent = hasty_agent()
    agent.knows(8510, library.id, "library")
    podman("stop", "-t", 0, "library")
    with gate.holds(podman, "start", "library"):
        assert not succeeds("pgrep", "-f", f"conmon.*{library.id}")
        is_starting(agent, 8510, lambda: "dport 8510 dnat" in run("nft", "list", "ruleset").out)
    has_started(agent, 8510, library, "10.78.10.1")


@case(wide=[SYSTEMD])
def ok_rootless_podman_slow_start() -> None:
    """pasta holds the port for a namespace that has no process yet."""
    gate = Gate()
    podman = RootlessPodman(*gate.in_hook())
    notes = podman.create("notes", web_server("notes"), "-p", "8554:80")
    agent = hasty_agent()
    with gate.holds(podman, "start", "notes"):
        assert not succeeds("pgrep", "-f", f"conmon.*{notes.id}")
        is_starting(agent, 8554, lambda: net.held_by(8554, "pas"))
    has_started(agent, 8554, notes, "127.0.0.1")


@case(wide=[SYSTEMD], seconds=900)
def rootless_podman_is_not_taken_for_its_container() -> None:
    """In about one start of eight, Podman's main thread stays in the network that it has made."""
    gate = Gate()
    podman = RootlessPodman(*gate.in_hook())
    podman.create("notes", web_server("notes"), "-p", "8555:80")
    agent = hasty_agent()
    for _ in range(40):
        with gate.holds(podman, "start", "notes"):
            networks = set(run("ps", "-C", "podman", "-p", 1, "-o", "netns=").out.split())
            is_told_as_starting(agent, 8555)
        if len(networks - {"-"}) > 1:
            break
        podman("stop", "-t", 0, "notes")
