"""`exposed` against real clients outside: it lists just what is open, and each fix works."""

import ipaddress
import os

from cases.paths import daemon, published
from rig import bridged, clients, net
from rig.agent import Cli
from rig.catalog import BARE, OTHER_HOSTS, OTHER_KERNELS, SYSTEMD, case
from rig.clients import NEIGHBOUR, OTHER_NEIGHBOUR, OUTSIDE, STRANGER, STRANGER6, WAN, WAN6, Asker, dial
from rig.engines import Docker
from rig.judge import patient_agent
from rig.system import Json, defer, eventually, sh


def has(entry: Json, source: str) -> bool:
    return any(ipaddress.ip_address(source) in ipaddress.ip_network(it) for it in entry["open_to"])


def is_listed(entries: list[Json], source: str, protocol: str, to: str, port: int) -> bool:
    same = (it for it in entries if (it["protocol"], it["to"]) == (protocol, to))
    return any(it["port"] <= port <= it["last_port"] and has(it, source) for it in same)


def agrees(cli: Cli, ports: list[int], *flags: object) -> dict[int, Json]:
    """Holds the list against three clients on each of these TCP ports, and returns its IPv4 entries."""
    entries = cli.json("exposed", *flags, status=None)["exposed"]
    assert {it["port"] for it in entries} <= set(ports), entries
    for source, to in ((NEIGHBOUR, WAN), (STRANGER, WAN), (STRANGER6, WAN6)):
        for port in ports:
            listed = is_listed(entries, source, "tcp", to, port)
            gets = dial(OUTSIDE, source, "tcp", to, port, 10 if listed else 0.5)
            assert listed == (gets == "served"), (source, port, gets, entries)
    return {it["port"]: it for it in entries if it["to"] == WAN}


def close(entry: Json) -> None:
    assert entry["remedy"]["by_hand"], entry
    sh("\n".join(entry["remedy"]["by_hand"]))


@case(BARE, wide=OTHER_KERNELS)
def forwards_get_past_the_input_rules_and_each_fix_closes_one_port() -> None:
    agent, shop = published(8541)
    bridged.docker_iptables(shop, 8542)
    daemon(8543), daemon(8544), daemon(8545, "127.0.0.1")
    ports = [8541, 8542, 8543, 8544, 8545, 8546]
    assert agent.json("exposed")["exposed"][0]["open_to"] == ["0.0.0.0/0"]
    sh("""nft 'table inet site { chain input { type filter hook input priority 0; policy drop;
        iif lo accept; meta l4proto ipv6-icmp accept; ct state established accept
        tcp dport { 8542, 8543 } ip saddr { 198.51.100.0/24, 10.0.0.0/8 } accept; }; }'""")
    eventually(lambda: agent.metric("portleak_firewall_bypassed_ports") == 2)
    found = agrees(agent, ports)
    assert [(port, it["bypasses_firewall"]) for port, it in found.items()] == [
        (8541, True),
        (8542, True),
        (8543, False),
    ]
    assert found[8543]["open_to"] == ["10.0.0.0/8", "198.51.100.0/24"]
    assert (
        found[8541]["reaches"]["owner"]["id"] == shop.id
        and "-p 127.0.0.1:8541:80" in found[8541]["remedy"]["summary"]
    )
    assert agent.text("exposed", status=1).out.startswith("Open past the firewall: 8541-8542/tcp")
    agent.text("exposed", "--allow", "8541-8543")
    agent.text("exposed", "--allow", "8541,8542", status=1)
    agent.text("exposed", "--allow", "8541,8542", "--from", STRANGER)

    close(found[8541])
    close(found[8542])
    found = agrees(agent, ports)
    assert list(found) == [8542, 8543] and not has(found[8542], STRANGER)
    assert shop.answers(8541)
    agent.text("exposed")
    eventually(lambda: agent.metric("portleak_firewall_bypassed_ports") == 0)


@case(BARE)
def a_neighbour_reaches_more_and_any_rule_can_open_ports() -> None:
    agent, shop = published(8547)
    shop.start(
        lambda: os.setns(os.pidfd_open(shop.pid), os.CLONE_NEWNET), lambda: net.serve(net.listener(81), "81")
    )
    sh(f"iptables -t nat -A DOCKER -d 127.0.0.1 -p tcp --dport 8548 -j DNAT --to {shop.address}:80")
    near = agent.json("exposed")["neighbours"]
    assert {(it["to"], it["port"]) for it in near} == {
        ("127.0.0.1", 8548),
        (shop.address, 80),
        (shop.address, 81),
    }
    assert near[0]["open_to"] == ["198.51.100.0/24"]
    assert dial(OUTSIDE, NEIGHBOUR, "tcp", shop.address, 80, 10) == "served"
    close(next(it for it in near if it["port"] == 80))
    assert dial(OUTSIDE, NEIGHBOUR, "tcp", shop.address, 80, 1) == "dropped"
    Asker(agent, 8547).is_("served")

    sh("nft flush ruleset")
    daemon(8549)
    sh(f"""nft 'table ip odd {{ chain in {{ type nat hook prerouting priority -100;
        ip saddr {OTHER_NEIGHBOUR} tcp dport > 20000 redirect to :8549
        ip saddr & 255.255.255.0 == 11.22.33.0 dnat to tcp dport map {{ 7 : {shop.address} . 81 }}
        }}; }}'""")
    entries = agent.json("exposed")["exposed"]
    assert [(it["port"], it["last_port"], it["open_to"]) for it in entries] == [
        (7, 7, ["11.22.33.0/24"]),
        (8549, 8549, ["0.0.0.0/0"]),
        (20001, 65535, [f"{OTHER_NEIGHBOUR}/32"]),
    ]
    for entry, source, port in ((entries[0], STRANGER, 7), (entries[2], OTHER_NEIGHBOUR, 40000)):
        assert dial(OUTSIDE, source, "tcp", WAN, port, 10) == "served"
        close(entry)
        assert dial(OUTSIDE, source, "tcp", WAN, port, 1) == "dropped"


@case(wide=[SYSTEMD, OTHER_HOSTS[2]])
def docker_gets_past_the_input_chain() -> None:
    docker, agent = Docker(), patient_agent()
    clients.plug_in_outside()
    shop = docker.publish("shop", 8550, "-p", "127.0.0.1:8551:80")
    agent.knows(8550, shop.id, "shop")
    sh("iptables -A INPUT -i wan0 -j DROP")
    defer(sh, "iptables -D INPUT -i wan0 -j DROP")
    entry = agrees(agent, [8550, 8551])[8550]
    assert entry["bypasses_firewall"] and "-p 127.0.0.1:8550:80" in entry["remedy"]["summary"]
    address = docker.inspect(shop, ".NetworkSettings.Networks.bridge.IPAddress")
    is_near = is_listed(agent.json("exposed", status=1)["neighbours"], NEIGHBOUR, "tcp", address, 80)
    assert is_near == (dial(OUTSIDE, NEIGHBOUR, "tcp", address, 80, 3) == "served")
    close(entry)
    defer(sh, "iptables -t raw -D PREROUTING 1")
    assert 8550 not in agrees(agent, [8550, 8551]) and net.answer(8550) == "shop"
