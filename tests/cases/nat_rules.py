"""Rules in each engine's shape, in a real kernel, for containers that no engine knows."""

import fcntl
import signal
import socket
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rig import bridged, net
from rig.agent import Agent, Cli
from rig.bridged import HOST, HOST6, Bridged
from rig.catalog import BARE, OTHER_KERNELS, case, elsewhere
from rig.system import Background, Json, defer, eventually, run, scratch, send_signal, sh, throughout

EVERY_KERNEL = (BARE, *OTHER_KERNELS)
DOCKER, PODMAN = "system.slice/docker-{id}.scope", "machine.slice/libpod-{id}.scope"
NERDCTL, CRIO = "system.slice/nerdctl-{id}.scope", "kubepods.slice/crio-{id}.scope"
NETLINK_NETFILTER, GET_GENERATION = 12, 0x0A10

Publish = Callable[[Bridged, int], None]
SHAPES: list[tuple[Publish, str, str]] = [
    (bridged.docker_iptables, DOCKER, HOST),
    (partial(bridged.docker_iptables, tool="ip6tables-legacy"), DOCKER, HOST6),
    (bridged.docker_nftables, DOCKER, HOST6),
    (bridged.nerdctl, NERDCTL, HOST),
    (partial(bridged.nerdctl, tool="iptables-legacy"), NERDCTL, HOST),
    (bridged.portmap_nftables, NERDCTL, HOST),
    (bridged.netavark_nftables, PODMAN, HOST),
    (bridged.crio_iptables, CRIO, HOST),
    (bridged.crio_nftables, CRIO, HOST),
]


def rule_agent() -> Agent:
    bridged.bridge()
    return Agent("--interval", "1s")


def published(agent: Agent, publish: Publish, port: int, number: int, path: str = DOCKER) -> Bridged:
    container = Bridged(number, path)
    publish(container, port)
    agent.knows(port, container.id)
    return container


def restore_commands(report: Json) -> list[str]:
    assert report["outcome"] == "done"
    return [done["restore_command"] for port in report["ports"] for done in port["done"]]


@case(BARE, wide=(*OTHER_KERNELS, *elsewhere(BARE)), seconds=600)
def every_shape_is_found_reclaimed_and_restored() -> None:
    agent, containers = rule_agent(), {}
    for number, (publish, path, host) in enumerate(SHAPES, 2):
        containers[8300 + number] = container = published(agent, publish, 8300 + number, number, path)
        eventually(partial(container.answers, 8300 + number, host))
    assert agent.finds_nothing() and not agent.webhook.accepted
    for container in containers.values():
        container.remove()

    eventually(lambda: len(agent.leaks()) == len(SHAPES))
    found = {leak["port"]: (leak["kind"], leak["owner"]["id"]) for leak in agent.leaks()}
    assert found == {port: ("stale_forward", container.id) for port, container in containers.items()}

    before = bridged.ruleset()
    restores = [restore_commands(agent.json("reclaim", port, "--yes")) for port in containers]
    assert not [rule for rule in bridged.ruleset() if any(f" {port}" in rule for port in containers)]
    eventually(agent.finds_nothing)
    run("sh", "-e", stdin="\n".join(command for commands in restores for command in commands))
    assert bridged.ruleset() == before


@case(wide=EVERY_KERNEL, seconds=600)
def the_suggested_commands_delete_every_shape() -> None:
    agent = rule_agent()
    shapes = enumerate(SHAPES, 2)
    for container in [published(agent, publish, 8300 + n, n, path) for n, (publish, path, _) in shapes]:
        container.remove()
    eventually(lambda: len(agent.leaks()) == len(SHAPES))
    commands = [command for leak in agent.leaks() for command in leak["remedy"]["by_hand"]]
    run("sh", "-e", stdin="\n".join(commands))
    eventually(agent.finds_nothing)
    assert not [rule for rule in bridged.ruleset() if "10.77.0." in rule or "fd00:77:" in rule]


@case(wide=EVERY_KERNEL, seconds=600)
def blocking_agrees_with_real_packets() -> None:
    """A stale rule and a live one share a port, in one table or two, and either of them comes first."""
    agent, outcomes = rule_agent(), []

    def has_both_rules(port: int) -> bool:
        return len(agent.claims(port)) == 2

    in_legacy = partial(bridged.nerdctl, tool="iptables-legacy")
    pairs: list[tuple[Publish, Publish]] = [
        (bridged.nerdctl, bridged.nerdctl),
        (bridged.nerdctl, bridged.portmap_nftables),
        (bridged.portmap_nftables, bridged.nerdctl),
        (in_legacy, bridged.portmap_nftables),
        (bridged.portmap_nftables, in_legacy),
    ]
    for number, (publish_stale, publish_live) in enumerate(pairs, 1):
        port = 8400 + number
        stale, live = (
            published(agent, publish_stale, port, 10 + number, NERDCTL),
            Bridged(20 + number, NERDCTL),
        )
        publish_live(live, port)
        stale_wins = eventually(partial(net.answer, port, HOST)) == stale.id
        eventually(partial(has_both_rules, port))
        stale.remove()
        assert eventually(agent.only_leak)["blocking"] == stale_wins
        agent.json("reclaim", port, "--yes")
        assert live.answers(port)
        outcomes.append(stale_wins)
    # Whether the legacy table is the older one depends on the cases that this guest has already run.
    assert outcomes[:3] == [True, False, True] and outcomes[3] != outcomes[4]


@case(wide=[BARE])
def a_stale_rule_misroutes_to_the_next_tenant() -> None:
    agent = rule_agent()
    published(agent, bridged.nerdctl, 8410, 2, NERDCTL).remove()
    assert agent.webhook.wait_for("firing", 8410)["leak"]["misroutes_to"] is None
    tenant = Bridged(2, NERDCTL)
    eventually(lambda: tenant.answers(8410))
    assert eventually(lambda: agent.only_leak()["misroutes_to"])["id"] == tenant.id
    agent.json("reclaim", 8410, "--yes")
    assert net.answer(8410, HOST) is None and tenant.answers(80, tenant.address)


@case(BARE)
def an_unreadable_rule_is_a_blind_spot() -> None:
    agent, container = rule_agent(), Bridged(2)
    bridged.docker_iptables(container, 8420)
    strange = (
        "DOCKER -p tcp --dport 8421 -m statistic --mode nth --every 2 --packet 0 -j DNAT --to 10.77.0.9:80"
    )
    run("iptables-nft", "-t", "nat", "-A", *strange.split())

    def blind_spots(cli: Cli) -> list[str]:
        return [spot["reason"] for spot in cli.json("ports")["blind_spots"] if spot["source"] == "nat"]

    for cli in (agent, Cli()):
        (reason,) = eventually(partial(blind_spots, cli))
        assert "DOCKER, rule 2" in reason and "statistic" in reason
        assert cli.claims(8420) and not cli.claims(8421)
        assert not cli.json("scan", status=3)["leaks"]
    assert agent.metric("portleak_unreadable", source="nat") == 1
    run("iptables-nft", "-t", "nat", "-D", *strange.split())
    eventually(lambda: not blind_spots(agent))


@case(BARE)
def claims_do_not_pile_up_while_the_table_is_read_in_part() -> None:
    """Past 100 strange rules the agent gives up on a table, so a rule that it misses may still be there."""

    def claimed_ports() -> set[int]:
        return {claim["port"] for claim in agent.json("ports")["ports"] if 8000 <= claim["port"] < 9000}

    agent = rule_agent()
    stale = published(agent, bridged.docker_iptables, 8000, 2)
    stale.remove()
    agent.webhook.wait_for("firing", 8000)
    strange = (
        "-A DOCKER -d 192.0.2.9 -m statistic --mode random --probability 0.5 -j DNAT --to 10.77.0.9\n" * 101
    )
    run("iptables-nft-restore", "--noflush", stdin=f"*nat\n{strange}COMMIT\n")
    eventually(lambda: "nat" in agent.metrics().sources_down())
    for port in range(8001, 8004):
        job = published(agent, bridged.portmap_nftables, port, 3)
        run("nft", "flush", "chain", "ip", "cni_hostport", "hostports")
        job.remove()
    eventually(lambda: claimed_ports() == {8000}, 20)
    assert agent.webhook.history() == [("firing", 8000)]


@case(BARE, wide=OTHER_KERNELS)
def no_rule_is_missed_while_its_table_is_replaced() -> None:
    """A commit shows its new generation long before it ends, if it has much to delete and little CPU."""
    agent = rule_agent()
    stale, live = (published(agent, bridged.docker_iptables, 8440 + at, 2 + at) for at in range(2))
    stale.remove()
    agent.webhook.wait_for("firing", 8440)
    rules = scratch() / "rules"
    rules.write_text(run("iptables-save", "-t", "nat").out)
    unrelated = "-A POSTROUTING -s 192.0.2.9 -j MASQUERADE\n" * 2000
    run("iptables-restore", "--noflush", stdin=f"*nat\n{unrelated}COMMIT\n")

    # To close a netfilter socket waits for the commit, so nobody may look before the generation has changed.
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER) as netlink:

        def generation() -> bytes:
            netlink.send(struct.pack("IHH12x", 20, GET_GENERATION, 1))
            return netlink.recv(4096)[24:28]

        before, hog = generation(), Background("sh", "-c", "while :; do :; done")
        send_signal(signal.SIGSTOP, agent.process.pid)
        restore = Background("nice", "-n", "19", "iptables-restore", rules)
        while generation() == before:
            assert restore.running or generation() != before
        send_signal(signal.SIGCONT, agent.process.pid)
        assert {8440, 8441} <= {claim["port"] for claim in agent.json("ports")["ports"]}
        (path,) = agent.json("why", f"{HOST}:8441", "--from", "host", status=None)["paths"]
        assert path["outcome"] in ("served", "unknown"), path
        hog.kill()
    assert restore.process.wait() == 0 and live.answers(8441)
    assert agent.json("reclaim", 8440, "--yes")["outcome"] == "done"
    agent.webhook.wait_for("resolved", 8440)
    assert agent.webhook.history() == [("firing", 8440), ("resolved", 8440)]


@case(wide=EVERY_KERNEL)
def legacy_reclaim_waits_for_the_lock_and_keeps_counters() -> None:
    agent = rule_agent()
    publish = partial(bridged.docker_iptables, tool="iptables-legacy")
    stale, neighbour = published(agent, publish, 8430, 2), published(agent, publish, 8431, 3)
    eventually(lambda: neighbour.answers(8431))
    stale.remove()
    agent.webhook.wait_for("firing", 8430)

    def docker_chain() -> list[str]:
        return [line for line in run("iptables-legacy-save", "-c").out.splitlines() if "-A DOCKER" in line]

    before = docker_chain()
    assert not before[1].startswith("[0:0]")
    with Path("/run/xtables.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        reclaim = Background(*agent.argv("reclaim", 8430, "--yes"))
        throughout(lambda: reclaim.running and docker_chain() == before, 4)
    assert reclaim.process.wait(60) == 0
    assert docker_chain() == before[1:]
    assert neighbour.answers(8431)


@case(wide=(*EVERY_KERNEL, *elsewhere(BARE)))
def an_ipv6_udp_flow_outlives_its_rule() -> None:
    """A neighbour's flow on the same port, in the other family, has to stay."""
    agent, stale, neighbour = rule_agent(), Bridged(2), Bridged(3)
    defer(run, "conntrack", "-F")
    bridged.docker_iptables(stale, 8440, "ip6tables-nft", "udp")
    bridged.docker_iptables(neighbour, 8440, "iptables-nft", "udp")
    # The kernel stops tracking a family when its last NAT rule goes.
    bridged.docker_iptables(neighbour, 8441, "ip6tables-nft")
    eventually(lambda: {claim["owner"]["id"] for claim in agent.claims(8440) if claim["owner"]} >= {stale.id})
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.sendto(b"hit", (HOST, 8440))
        Background("bash", "-c", f"exec 3> /dev/udp/{HOST6}/8440; while :; do echo >&3; sleep 1; done")

        def flows() -> str:
            return sh("conntrack -L -f ipv4 -p udp; conntrack -L -f ipv6 -p udp").out

        eventually(lambda: f"src={stale.address6} " in flows())
        run("ip6tables-nft", "-t", "nat", "-D", "DOCKER", 1)
        stale.remove()
        leak = agent.webhook.wait_for("firing", 8440)["leak"]
        assert (leak["kind"], leak["protocol"], leak["owner"]["id"]) == ("stale_conntrack", "udp", stale.id)
        client.sendto(b"hit", (HOST, 8440))
        agent.json("reclaim", "8440/udp", "--yes")
        assert f"src={stale.address6} " not in flows() and f"src={neighbour.address} " in flows()


@case(wide=EVERY_KERNEL)
def looking_loads_no_module() -> None:
    def netfilter_modules() -> list[str]:
        names = (line.split()[0] for line in Path("/proc/modules").read_text().splitlines())
        return [name for name in names if name.startswith(("nf", "xt_", "iptable_", "ip6table_", "ip6t_"))]

    def nftables_is_unloaded() -> bool:
        sh(f"rmmod {' '.join(netfilter_modules())}", status=None)
        return "nf_tables" not in netfilter_modules()

    run("nft", "flush", "ruleset")
    eventually(nftables_is_unloaded)
    before = netfilter_modules()
    with net.bound(8450, protocol="udp"):
        agent = Agent()
        for cli in (agent, Cli()):
            assert not cli.json("scan")["blind_spots"]
            cli.json("why", "8450/udp")
    assert agent.metric("portleak_source_up", source="nat") == 1
    assert netfilter_modules() == before
