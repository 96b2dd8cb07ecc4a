"""What `why` predicts under seeded random firewalls, against real connections."""

import contextlib
import json
import select
import socket
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from random import Random

from cases.exposed import is_listed
from rig import bridged, clients, random_rules
from rig.agent import Agent
from rig.bridged import Bridged
from rig.catalog import BARE, OTHER_KERNELS, Guest, case
from rig.clients import (
    HOST,
    NEIGHBOUR,
    OTHER_NEIGHBOUR,
    OUTSIDE,
    STRANGER,
    STRANGER6,
    WAN,
    WAN6,
    Client,
    inside,
)
from rig.random_rules import PORTS
from rig.system import Json, defer, note, run, sh

BACKENDS = [["nft"], ["iptables-nft"], ["iptables-legacy"], ["nft", "iptables-nft", "iptables-legacy"]]
LINKS = ["wan0", "br77", "lo"]
FIREWALLS = Guest(init="bare", extra="firewalls")
QUIET_SECONDS = 0.15
"""Packets between namespaces arrive at once, so this long without one means that no more will."""


class Servers:
    """Listeners in every namespace, which note for each client's port where it has arrived."""

    def __init__(self) -> None:
        self.sockets: list[socket.socket] = []
        self.reached: dict[int, str] = {}

    def add(self, namespace: str, address: str, port: int) -> None:
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            with inside(namespace):
                made = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
            defer(made.close)
            made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            made.bind((address, port))
            if kind == socket.SOCK_STREAM:
                made.listen(4096)
            elif ":" in address:
                made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
            else:
                made.setsockopt(socket.IPPROTO_IP, socket.IP_PKTINFO, 1)
            self.sockets.append(made)

    def answer(self, server: socket.socket) -> None:
        if server.type == socket.SOCK_STREAM:
            connection, peer = server.accept()
            address, port = connection.getsockname()[:2]
            self.reached[peer[1]] = f"{address.removeprefix('::ffff:')} {port}"
            self.accepted.append(connection)
            return
        _, [(level, kind, info)], _, peer = server.recvmsg(100, 100)
        # The answer comes from the address that was asked, by whichever link the route gives.
        info = info[:16] + bytes(4) if level == socket.IPPROTO_IPV6 else bytes(4) + info[8:] * 2
        with contextlib.suppress(OSError):
            server.sendmsg([b"hello"], [(level, kind, info)], 0, peer)

    def judge(self, attempts: list[Client]) -> None:
        """Gives each attempt its outcome, and closes it."""
        self.accepted: list[socket.socket] = []
        self.reached.clear()
        while ready := select.select(self.sockets, [], [], QUIET_SECONDS)[0]:
            for server in ready:
                self.answer(server)
        for attempt in attempts:
            attempt.notice_errors()
            has_answer = not attempt.is_tcp and bool(select.select([attempt.socket], [], [], 0)[0])
            if has_answer or attempt.port in self.reached:
                attempt.outcome = "served"
        for end in [*(attempt.socket for attempt in attempts), *self.accepted]:
            end.close()


class Node:
    """A host with an outside link, and two containers on a bridge."""

    def __init__(self, has_ipset: bool):
        self.has_ipset = has_ipset
        bridged.bridge()
        clients.plug_in_outside()
        run("modprobe", "br_netfilter")
        defer(sh, "rmmod br_netfilter; sysctl -qw net.ipv4.ip_forward=0 net.ipv6.conf.all.forwarding=0")
        defer(sh, "sysctl -qw net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.all.route_localnet=0")
        sh(
            "for v in 4 6; do ip -$v rule add fwmark 3 table 77; "
            "ip -$v route add blackhole default table 77; done"
        )
        defer(sh, "for v in 4 6; do ip -$v rule del fwmark 3 table 77; ip -$v route flush table 77; done")
        sh(
            "sysctl -qw net.ipv4.icmp_msgs_burst=9999 net.ipv4.icmp_msgs_per_sec=99999 "
            "net.ipv4.route.error_cost=0"
        )
        self.containers = [Bridged(2), Bridged(3)]
        self.servers = Servers()
        for port, address in zip(PORTS, ["::", "::", "0.0.0.0", "127.0.0.1"], strict=False):
            self.servers.add(HOST, address, port)
        for container in self.containers:
            self.connect(container)
        self.agent = Agent()

    def connect(self, container: Bridged) -> None:
        """Neighbours are fixed, since a firewall that stops their discovery is not followed."""
        others = [(1, bridged.HOST, bridged.HOST6)]
        others += [
            (int(it.address[-1]), it.address, it.address6) for it in self.containers if it != container
        ]
        fixed = "ip neighbour add {} lladdr 02:00:00:00:77:0{} dev {}"
        container.sh(f"""
            ip link set lo up
            {"; ".join(fixed.format(one, number, "eth0") for number, *both in others for one in both)}
            ip route add default via {bridged.HOST}; ip route add default via {bridged.HOST6}
            sysctl -qw {clients.QUIET}
            sysctl -qw net.ipv4.icmp_msgs_burst=9999 net.ipv4.icmp_msgs_per_sec=99999 2> /dev/null || true
        """)
        sh(
            "; ".join(
                fixed.format(one, container.address[-1], "br77")
                for one in (container.address, container.address6)
            )
        )
        self.servers.add(f"/proc/{container.pid}/ns/net", "::", 88)
        self.servers.add(
            f"/proc/{container.pid}/ns/net", "0.0.0.0" if container.address[-1] == "2" else "::", 8001
        )

    def load(self, seed: int) -> str:
        """Replaces every rule and setting, and returns them for the report of a failure."""
        dice, backends = Random(seed), BACKENDS[seed % len(BACKENDS)]
        texts = {"nft -f -": "flush ruleset\n"}
        if "nft" in backends:
            texts["nft -f -"] += random_rules.nftables(dice, LINKS, True)
        if self.has_ipset:
            texts["ipset -exist restore"] = random_rules.ipsets(dice)
        for tool in (tool for tool in backends if tool != "nft"):
            # Which of two NAT chains of one priority runs first does not show, so only one backend has any.
            with_nat = len(backends) == 1 or (tool == "iptables-nft") == (seed % 8 < 4)
            for ip in ("ip", "ip6"):
                rules = random_rules.iptables(dice, ip, LINKS, with_nat, self.has_ipset)
                texts[f"{ip}{tool.removeprefix('ip')}-restore"] = rules
        if seed % len(BACKENDS) == 0:
            bridged.empty_legacy_tables()
        own = random_rules.nftables(dice, ["eth0", "lo"], False) if dice.random() < 0.3 else ""
        texts[f"nsenter --net --target {self.containers[0].pid} nft -f -"] = f"flush ruleset\n{own}"
        for command, text in texts.items():
            run(*command.split(), stdin=text)
        hairpin = f"/sys/class/net/v{self.containers[0].pid}/brport/hairpin_mode"
        settings = {
            "ipv4/ip_forward": dice.random() < 0.95,
            "ipv4/conf/wan0/forwarding": dice.random() < 0.95,
            "ipv4/conf/br77/forwarding": dice.random() < 0.95,
            "ipv6/conf/all/forwarding": dice.random() < 0.95,
            "ipv4/conf/all/rp_filter": dice.randint(0, 2),
            "ipv4/conf/all/route_localnet": dice.random() < 0.7,
            "bridge/bridge-nf-call-iptables": dice.random() < 0.6,
            "bridge/bridge-nf-call-ip6tables": dice.random() < 0.6,
            hairpin: dice.random() < 0.5,
        }
        for name, value in settings.items():
            Path("/proc/sys/net", name).write_text(str(int(value)))
        return "\n".join([*(f"# {command}\n{text}" for command, text in texts.items()), str(settings)])

    def predictions(self) -> list[tuple[str, Json]]:
        """Each with the namespace of its client."""
        ports = [f"{port}/{protocol}" for port in PORTS for protocol in ("tcp", "udp")]
        first = self.containers[0]
        askers = {"outside": OUTSIDE, "host": HOST, NEIGHBOUR: OUTSIDE, first.id: f"/proc/{first.pid}/ns/net"}
        paths = []
        for flags in ([], ["--from", NEIGHBOUR], ["--from", first.id]):
            paths += json.loads(self.agent.text("why", *ports, *flags, "-o", "json", status=None).out)[
                "paths"
            ]
        return [(askers[path["from"]], path) for path in paths]


def disagreement(path: Json, attempt: Client, reached: str | None) -> str | None:
    if path["outcome"] in ("depends", "unknown"):
        return None
    address, _, port = (path["reaches"] or {"address": ""})["address"].rpartition(":")
    if path["outcome"] == attempt.outcome and reached in (None, f"{address.strip('[]')} {port}"):
        return None
    told = [path[field] for field in ("from", "protocol", "to", "port", "outcome", "steps", "rule")]
    return f"{attempt.outcome} {reached}, not: {told}"


def wrongly_listed(node: Node) -> list[str]:
    """Holds `exposed` against each kind of client outside, on every port that a rule or a server has."""
    exposure = json.loads(node.agent.text("exposed", "-o", "json", status=None).out)
    sure = [it for it in exposure["exposed"] if it["outcome"] not in ("depends", "unknown")]
    pairs = [(source, WAN) for source in (NEIGHBOUR, OTHER_NEIGHBOUR, STRANGER)] + [(STRANGER6, WAN6)]
    ports = [*PORTS, PORTS[-1] + 1]
    asked = [
        (source, protocol, to, port) for source, to in pairs for protocol in ("tcp", "udp") for port in ports
    ]
    attempts = [Client(OUTSIDE, *each) for each in asked]
    node.servers.judge(attempts)
    return [
        f"exposed is wrong: {each} is {attempt.outcome}; {exposure['blind_spots']}"
        for each, attempt in zip(asked, attempts, strict=True)
        if (
            not is_listed(exposure["exposed"], *each) and not exposure["blind"]
            if attempt.outcome == "served"
            else is_listed(sure, *each)
        )
    ]


def compare(seeds: Sequence[int], has_ipset: bool = False) -> None:
    # UDP flows last for half a minute, and the next case has the same addresses.
    defer(run, "conntrack", "-F")
    node, outcomes = Node(has_ipset), Counter[str]()
    wrong: list[str] = []
    began = time.monotonic()
    for seed in seeds:
        try:
            rules = node.load(seed)
        except AssertionError as refusal:
            # The dice may still throw a rule that contradicts itself.
            assert "conflicting" in str(refusal), refusal
            continue
        predictions = node.predictions()
        attempts = [
            Client(
                namespace,
                path["source"] if namespace == OUTSIDE else None,
                path["protocol"],
                path["to"],
                path["port"],
            )
            for namespace, path in predictions
        ]
        node.servers.judge(attempts)
        outcomes.update(path["outcome"] for _, path in predictions)
        pairs = zip(predictions, attempts, strict=True)
        found = [
            it
            for (_, path), one in pairs
            if (it := disagreement(path, one, node.servers.reached.get(one.port)))
        ]
        found += wrongly_listed(node)
        if found:
            wrong += [f"seed {seed}: {len(found)} wrong", *found[:3], rules]
            note(f"seed {seed}: {found[:3]}")
        assert len(wrong) < 24, "\n".join(wrong)
    note(f"{outcomes.total()} connections in {time.monotonic() - began:.0f} s: {dict(outcomes)}")
    assert not wrong, "\n".join(wrong)
    assert outcomes.total() >= 80 * len(seeds), outcomes
    assert all(outcomes[outcome] > outcomes.total() / 10 for outcome in ("served", "refused", "dropped")), (
        outcomes
    )
    assert outcomes["depends"] + outcomes["unknown"] <= outcomes.total() / 100, outcomes


@case(BARE, wide=OTHER_KERNELS)
def predictions_agree_with_the_kernel() -> None:
    compare(range(8))


@case(wide=[FIREWALLS], seconds=3600)
def twenty_thousand_predictions_agree_with_the_kernel() -> None:
    # These come first, since each takes a way through a bridge that few rulesets take.
    rare = [47, 71, 87, 96, 149, 200]
    compare([*rare, *(seed for seed in range(8, 258) if seed not in rare)], has_ipset=True)
