"""Real engines on their less usual firewall backends."""

import signal

from rig import net
from rig.bridged import empty_legacy_tables
from rig.catalog import OTHER_HOSTS, SYSTEMD, case
from rig.engines import Docker, Podman, web_server
from rig.judge import Leak, engine_agent
from rig.system import defer, eventually, run, send_signal, sh


def choose_iptables(backend: str) -> None:
    for tool in ("iptables", "ip6tables"):
        run("update-alternatives", "--set", tool, f"/usr/sbin/{tool}-{backend}")


@case(wide=[SYSTEMD, OTHER_HOSTS[2]], seconds=600)
def docker_on_legacy_iptables_with_ipv6() -> None:
    """A firewall tool restores both families' rules after their container has gone."""
    Docker.service("stop")
    run("nft", "flush", "ruleset")
    choose_iptables("legacy")
    defer(empty_legacy_tables)
    defer(choose_iptables, "nft")
    defer(Docker.service, "stop")
    docker = Docker({"ipv6": True, "fixed-cidr-v6": "fd00:d::/64", "experimental": True, "ip6tables": True})
    agent, api = engine_agent(grace=10), docker.publish("api", 8461)
    docker.publish("neighbour", 8462)
    agent.knows(8461, api.id, "api")

    def rules() -> list[str]:
        both = [net.nat_rules("DOCKER", program=f"{tool}-legacy") for tool in ("iptables", "ip6tables")]
        return [rule for family in both for rule in family if "--dport 8461" in rule]

    assert len(rules()) == 2
    saved = {tool: run(f"{tool}-save", "-t", "nat").out for tool in ("iptables", "ip6tables")}
    docker.remove(api)
    for tool, text in saved.items():
        run(f"{tool}-restore", stdin=text)

    leak = Leak(agent, "stale_forward", 8461, api, rules)
    leak.is_found()
    # A rule's grace begins anew if a look has caught it gone.
    eventually(lambda: {claim["address"] for claim in agent.only_leak()["claims"]} == {"0.0.0.0", "::"})
    leak.is_reclaimed()
    assert net.answer(8462) == "neighbour"
    agent.stop()


def netavark_successor_shares_the_chain(driver: str, listing: str) -> None:
    """A dead container's range hides its successor's. Podman's own clean-up has to work afterwards."""
    podman = Podman(launcher=("env", f"NETAVARK_FW={driver}"))
    agent, ports = engine_agent(), ("-p", "8471-8472:80-81")
    old = podman.start("old", web_server("old"), *ports)
    agent.knows(8472, old.id, "old")
    address = podman.inspect(old, ".NetworkSettings.IPAddress")
    send_signal(signal.SIGKILL, int(podman.inspect(old, ".State.ConmonPid")), podman.init_pid(old))
    agent.webhook.wait_for("firing", 8471)

    new = podman.start("new", web_server("new"), *ports)
    assert net.answer(8471) is None
    eventually(lambda: [leak["blocking"] for leak in agent.leaks()] == [True, True])
    assert {leak["owner"]["id"] for leak in agent.leaks()} == {old.id}
    assert agent.json("reclaim", "--owner", "old", "--yes")["outcome"] == "done"
    assert f"{address}:8" not in sh(listing).out and old.id not in sh(listing).out
    # From loopback, this needs the hairpin mark that the two containers shared.
    eventually(lambda: net.answer(8471) == "new")
    eventually(agent.finds_nothing)

    agent.stop()
    podman.remove(new)
    assert "8471" not in sh(listing).out


@case(wide=[SYSTEMD], seconds=600)
def netavark_iptables_shared_chain() -> None:
    netavark_successor_shares_the_chain("iptables", "iptables -t nat -S")


@case(wide=[SYSTEMD], seconds=600)
def netavark_nftables_shared_chain() -> None:
    netavark_successor_shares_the_chain("nftables", "nft list table inet netavark")
