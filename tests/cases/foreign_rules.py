"""Rules that take a port and are no engine's. They are told of and waited for, and never reclaimed."""

from rig import bridged, net
from rig.agent import Agent, Cli
from rig.bridged import HOST, Bridged
from rig.catalog import BARE, OTHER_KERNELS, case
from rig.judge import reclaim_refuses
from rig.system import run

IPTABLES = f"""\
*nat
-N DOCKER-INGRESS
-N KUBE-SERVICES
-N KUBE-NODEPORTS
-N KUBE-EXT-SHOP
-N KUBE-SVC-SHOP
-A PREROUTING -p tcp --dport 8709 -j ACCEPT
-A PREROUTING -i br77 -p tcp --dport 8701 -j DNAT --to-destination 10.88.0.200:80
-A PREROUTING -p tcp -m multiport --dports 8702,8709 -j REDIRECT --to-ports 9000
-A PREROUTING -d 198.51.100.1 -p tcp --dport 8710 -j DNAT --to-destination 10.88.0.200:80
-A OUTPUT -p tcp -m owner --uid-owner 1000 -j REDIRECT --to-ports 9001
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER-INGRESS
-A DOCKER-INGRESS -p udp --dport 8703 -j DNAT --to-destination 172.18.0.2:8703
-A PREROUTING -j KUBE-SERVICES
-A KUBE-SERVICES -d 10.96.0.20 -p tcp --dport 8711 -j KUBE-SVC-SHOP
-A KUBE-SERVICES -d {HOST} -p tcp --dport 8704 -j KUBE-EXT-SHOP
-A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS
-A KUBE-NODEPORTS -p tcp -m comment --comment default/shop -m tcp --dport 30705 -j KUBE-EXT-SHOP
COMMIT
"""
NFTABLES = f"""\
table inet incus {{
    chain prert.web.proxy0 {{
        type nat hook prerouting priority -100;
        ip daddr {HOST} tcp dport 8706 dnat ip to 10.9.0.2:80
    }}
}}
table ip kube-proxy {{
    chain external-shop {{ }}
    map service-nodeports {{
        type inet_proto . inet_service : verdict; elements = {{ tcp . 30707 : goto external-shop }};
    }}
    chain services {{ fib daddr type local meta l4proto . th dport vmap @service-nodeports; }}
    chain nat-prerouting {{ type nat hook prerouting priority -100; jump services; }}
}}
table ip mine {{
    set web {{ type inet_service; elements = {{ 8708 }}; }}
    chain early {{
        type nat hook prerouting priority -110;
        ip saddr 192.0.2.0/24 tcp dport @web redirect to :9002
    }}
}}
"""
EXPECTED = {
    8701: "arrives on br77 to 10.88.0.200:80",
    8702: "to port 9000 of this host",
    8703: "DOCKER-INGRESS",
    8704: "KUBE-SERVICES",
    8706: "nft inet incus",
    8708: "from 192.0.2.0/24 to port 9002",
    30705: "default/shop",
    30707: "nft ip kube-proxy",
}


def are_told_of(tool: str) -> None:
    bridged.bridge()
    run(f"{tool}-restore", stdin=IPTABLES)
    run("nft", "-f", "-", stdin=NFTABLES)
    cli = Cli()
    listed = {claim["port"]: claim["evidence"] for claim in cli.json("ports")["ports"] if claim["foreign"]}
    assert listed.keys() == EXPECTED.keys(), listed
    assert all(words in listed[port] for port, words in EXPECTED.items()), listed
    story = cli.json("why", 30705)
    assert story["verdict"] == "in_use" and "KUBE-NODEPORTS" in story["summary"]
    assert "Gave up" in cli.text("wait", 8702, "--timeout", "1s", status=1).out
    cli.text("wait", "8709-8711", "--timeout", "1s")
    assert cli.finds_nothing()


@case(BARE, wide=OTHER_KERNELS)
def foreign_rules_are_listed_and_waited_for() -> None:
    are_told_of("iptables-nft")


@case(wide=[BARE])
def so_are_those_of_legacy_iptables() -> None:
    are_told_of("iptables-legacy")


@case(BARE)
def a_foreign_rule_in_front_gets_the_traffic_first() -> None:
    bridged.bridge()
    agent, shop, other = Agent(), Bridged(2), Bridged(3)
    bridged.nerdctl(shop, 8712)
    agent.knows(8712, shop.id)
    for chain in ("PREROUTING", "OUTPUT"):
        run(
            "iptables",
            "-t",
            "nat",
            "-I",
            chain,
            *f"-p tcp --dport 8712 -j DNAT --to {other.address}:80".split(),
        )
    assert net.answer(8712, HOST) == other.id
    story = agent.json("why", 8712)
    assert [claim["foreign"] for claim in story["claims"]] == [True, True, False]
    assert f"before it reaches container {shop.id[:12]}" in story["summary"]
    reclaim_refuses(agent, 8712)
