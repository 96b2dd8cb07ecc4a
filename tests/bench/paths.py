"""What `why` and `exposed` cost among kube-proxy's rules."""

import subprocess
import time
from collections.abc import Sequence

from bench import kube_proxy
from bench.figures import against
from bench.meters import metered_agent
from bench.pods import PORTMAP_BASE
from rig import bridged, clients
from rig.api_server import ApiServer
from rig.bridged import Bridged
from rig.system import run

PORTS = range(20_000, 21_000)
CONTAINERS = 20


def millions(argv: Sequence[str]) -> float:
    """The least of three runs, since the agent may be at work of its own during one."""
    times = []
    for _ in range(3):
        started = time.monotonic_ns()
        subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
        times.append(time.monotonic_ns() - started)
    return min(times) / 1e6


def publish(container: Bridged, ports: range) -> None:
    rule = "-A CNI-HOSTPORT-DNAT -p tcp --dport {} -j CNI-DN-{}"
    dnat = "-A CNI-DN-{} -p tcp --dport {} -j DNAT --to-destination {}:80"
    chain = container.id[:21]
    lines = [
        line
        for port in ports
        for line in (rule.format(port, chain), dnat.format(chain, port, container.address))
    ]
    kube_proxy.restore([f":CNI-DN-{chain} -", *lines], "iptables-nft")


def measure() -> None:
    bridged.bridge()
    clients.plug_in_outside()
    run("sysctl", "net.ipv4.ip_forward=1")
    kube_proxy.restore([*kube_proxy.BASE, *PORTMAP_BASE], "iptables-nft")
    containers = [Bridged(2 + number) for number in range(CONTAINERS)]
    for container in containers:
        container.sh(f"ip route add default via {bridged.HOST}")
    ApiServer([])
    agent = metered_agent()
    publish(containers[0], PORTS[:1])
    costs = {}
    for rules in (2_000, 20_000):
        kube_proxy.restore(kube_proxy.services(rules // kube_proxy.RULES_PER_SERVICE), "iptables-nft")
        assert agent.json("why", PORTS[0])["paths"][0]["outcome"] == "served"
        costs[rules] = millions(agent.argv("why", PORTS[0]))
    peers = millions(["iptables-save"])
    against("why PORT, with 20,000 rules", costs[20_000], "million", "iptables-save", peers, 1)
    against("  the same", costs[20_000], "million", "2,000 rules", costs[2_000], 12)

    for number, container in enumerate(containers):
        publish(container, PORTS[number::CONTAINERS])
    listed = run(*agent.argv("exposed", "-o", "json"), seconds=900).json["exposed"]
    assert {it["port"] for it in listed} == set(PORTS)
    peers = millions(["iptables-save"])
    against(
        "exposed, with 1,000 ports too", millions(agent.argv("exposed")), "million", "iptables-save", peers, 3
    )
