"""Seeded random firewalls, in the words of nft and of iptables."""

# Each line has one match in both spellings, which are easiest to compare side by side.
# ruff: noqa: E501

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from rig.clients import NEIGHBOUR, STRANGER, STRANGER6, WAN, WAN6

PORTS = [8001, 8002, 8003, 8004, 8005, 8006]
TARGETS = {"ip": ["10.77.0.2", "10.77.0.3"], "ip6": ["fd00:77::2", "fd00:77::3"]}
NETWORKS = {
    "ip": [
        WAN,
        NEIGHBOUR,
        STRANGER,
        "11.0.0.0/8",
        "198.51.100.0/25",
        "10.77.0.0/24",
        "127.0.0.0/8",
        "10.77.0.2",
    ],
    "ip6": [WAN6, STRANGER6, "2a00::/16", "2001:db8:1::/64", "fd00:77::/64", "::1", "fd00:77::2"],
}
STAGES = ["prerouting", "input", "forward", "output", "postrouting"]
IPTABLES = {"raw": [0, 3], "mangle": [0, 1, 2, 3, 4], "nat": [0, 3, 4], "filter": [1, 2, 3]}
IPSETS = {
    "ports": "bitmap:port range 0-9000",
    **{f"nets-{ip}": f"hash:net family {name}" for ip, name in (("ip", "inet"), ("ip6", "inet6"))},
    **{f"pairs-{ip}": f"hash:ip,port family {name}" for ip, name in (("ip", "inet"), ("ip6", "inet6"))},
}

Words = tuple[str, str]
"""The same thing for nft and for iptables. One that is empty has no words there."""


@dataclass
class Rules:
    """Makes the rules of one chain."""

    dice: Random
    ip: str
    stage: str
    kind: str
    """`filter`, `nat` or `mangle`; `raw` comes before conntrack; `link` is a netdev or bridge chain."""
    is_nft: bool
    has_ipset: bool
    links: list[str]

    def maybe_not(self) -> Words:
        return ("!= ", "! ") if self.dice.random() < 0.25 else ("", "")

    def port(self) -> int:
        return self.dice.choice([*PORTS, 88, 88])

    def ports(self, protocol: str) -> Words:
        no, bang = self.maybe_not()
        one, other = sorted([self.port(), self.port() + 1])
        end = self.dice.choice("dddds")
        return self.dice.choice([
            (f"{protocol} {end}port {no}{one}", f"-p {protocol} {bang}--{end}port {one}"),
            (f"{protocol} {end}port {no}{one}-{other + 1}", f"-p {protocol} {bang}--{end}port {one}:{other + 1}"),
            (f"{protocol} {end}port {no}{{ {one}, {other + 2}-8020 }}", f"-p {protocol} -m multiport {bang}--{end}ports {one},{other + 2}:8020"),
            (f"{protocol} {end}port {no}@ports", f"-p {protocol} -m set {bang}--match-set ports dst" * self.has_ipset * (self.kind == "nat")),
            (f"meta l4proto {no}{protocol}", f"{bang}-p {protocol}"),
            (f"{self.ip} daddr . meta l4proto . th dport @pairs-{self.ip}", f"-m set --match-set pairs-{self.ip} dst,dst" * self.has_ipset * (self.kind == "nat")),
            ("tcp flags & (syn | ack | rst) == syn", "-p tcp --syn"),
            ("tcp flags syn", "-p tcp ! --tcp-flags SYN NONE"),
            (f"meta l4proto {'icmp' if self.ip == 'ip' else 'ipv6-icmp'}", f"-p {'icmp' if self.ip == 'ip' else 'icmpv6'}"),
        ])  # fmt: skip

    def address(self) -> Words:
        no, bang = self.maybe_not()
        end, network = self.dice.choice("sd"), self.dice.choice(NETWORKS[self.ip])
        first, last = ("10.0.0.0", "12.0.0.9") if self.ip == "ip" else ("2001::", "2a00:ffff::")
        long = "src" if end == "s" else "dst"
        return self.dice.choice([
            (f"{self.ip} {end}addr {no}{network}", f"{bang}-{end} {network}"),
            (f"{self.ip} {end}addr {no}{network}", f"{bang}-{end} {network}"),
            (f"{self.ip} {end}addr {no}{first}-{last}", f"-m iprange {bang}--{long}-range {first}-{last}"),
            (f"{self.ip} {end}addr {no}@nets-{self.ip}", f"-m set {bang}--match-set nets-{self.ip} {long}" * self.has_ipset),
            (f"fib {end}addr type {no}local" * (self.kind != "link"), f"-m addrtype {bang}--{long}-type LOCAL"),
        ])  # fmt: skip

    def link(self) -> Words:
        no, bang = self.maybe_not()
        sides = {"prerouting": "i", "input": "i", "ingress": "i", "forward": "io"}.get(self.stage, "o")
        side, name = self.dice.choice(sides), self.dice.choice(self.links)
        return self.dice.choice([
            (f'{side}ifname {no}"{name}"', f"{bang}-{side} {name}"),
            (f'{side}ifname {no}"{name[:2]}*"', f"{bang}-{side} {name[:2]}+"),
            (f'{side}if {no}"{name}"', f"{bang}-{side} {name}"),
        ])  # fmt: skip

    def state(self) -> Words:
        no, bang = self.maybe_not()
        states = ",".join(self.dice.sample(["new", "established", "related", "invalid", "untracked"], 2))
        mark, port = self.dice.randint(1, 3), self.port()
        marks = [(f"meta mark & 3 {no or '== '}{mark}", f"-m mark {bang}--mark {mark}/3")]
        return self.dice.choice(marks if self.kind == "link" else [*marks, (f"ct state {states}", f"-m conntrack {bang}--ctstate {states.upper()}"), ("ct state established,related", "-m state --state ESTABLISHED,RELATED"), ("ct state new", "-m conntrack --ctstate NEW"), ("ct status dnat", f"-m conntrack {bang}--ctstate DNAT"), ("ct status snat", "-m conntrack --ctstatus SEEN_REPLY"), ("ct direction reply", "-m conntrack --ctdir REPLY"), (f"ct mark {no}{mark}", f"-m connmark {bang}--mark {mark}"), (f"ct protocol tcp ct original proto-dst {no}{port}", f"-m conntrack {bang}--ctorigdstport {port}"), (f"ct reply {self.ip} saddr {TARGETS[self.ip][0]}", f"-m conntrack --ctreplsrc {TARGETS[self.ip][0]}"), ("fib saddr . iif oif exists" * (self.stage == "prerouting"), "-m rpfilter" * (self.stage == "prerouting" and self.kind in ("raw", "mangle")))])  # fmt: skip

    def translation(self, protocol: str) -> str:
        """With its test of the port, which a rule needs in order to name another."""
        target, port = self.dice.choice(TARGETS[self.ip]), self.dice.choice([88, 88, 88, 8001, 81])
        to = f"{target}:{port}" if self.ip == "ip" else f"[{target}]:{port}"
        own, first = self.dice.choice(PORTS), self.dice.choice(PORTS)
        nft, iptables = f"{protocol} dport {first}-{first + 1}", f"-p {protocol} --dport {first}:{first + 1}"
        bridge = "10.77.0.1" if self.ip == "ip" else "fd00:77::1"
        choices = [
            (f"{nft} dnat {self.ip} to {to}", f"{iptables} -j DNAT --to-destination {to}"),
            (f"{nft} dnat {self.ip} to {to}", f"{iptables} -j DNAT --to-destination {to}"),
            (f"{nft} dnat {self.ip} to {target}", f"{iptables} -j DNAT --to-destination {target}"),
            (f"{nft} redirect to :{own}", f"{iptables} -j REDIRECT --to-ports {own}"),
            (f"meta l4proto {protocol} dnat {self.ip} to th dport map {{ {first} : {target} . {port} }}", f"{iptables} -j ACCEPT"),
        ] if self.stage != "postrouting" else [
            ('oifname "br77" masquerade', "-o br77 -j MASQUERADE"),
            (f'oifname "br77" snat {self.ip} to {bridge}', f"-o br77 -j SNAT --to-source {bridge}"),
        ]  # fmt: skip
        return self.dice.choice(choices)[not self.is_nft]

    def action(self, is_tcp: bool, chains: list[str]) -> Words:
        mark = self.dice.randint(1, 3)
        can_reject = self.kind == "filter" and self.stage in ("input", "forward", "output")
        choices = [("accept", "-j ACCEPT")] * 3 + [
            ("return", "-j RETURN"),
            (f"meta mark set meta mark | {mark}", f"-j MARK --or-mark {mark}"),
            (f"meta mark set {mark}", f"-j MARK --set-xmark {mark}/1"),
            ("limit rate 1/hour counter", "-m limit --limit 1/hour"),
            *[("drop", "-j DROP")] * 2 * (self.kind != "nat"),
            *[("reject", "-j REJECT")] * can_reject,
            *[("reject with icmpx admin-prohibited", "-j REJECT")] * can_reject,
            *[("reject with icmpx host-unreachable", "-j REJECT")] * can_reject,
            *[("reject with tcp reset", "-j REJECT --reject-with tcp-reset")] * can_reject * is_tcp,
            *[("notrack", "-j CT --notrack")] * (self.kind == "raw"),
            *[(f"ct mark set {mark}", f"-j CONNMARK --set-mark {mark}")] * (self.kind != "link"),
            *[("ct mark set meta mark", "-j CONNMARK --save-mark")] * (self.kind != "link"),
            *[("meta mark set ct mark", "-j CONNMARK --restore-mark")] * (self.kind != "link"),
        ]
        for chain in chains:
            choices += [(f"jump {chain}", f"-j {chain}")] * 3 + [(f"goto {chain}", f"-g {chain}")]
            choices += [(f"th dport vmap {{ 88 : jump {chain}, 8001-8002 : accept }}", f"-j {chain}")] * (
                self.kind == "nat"
            )
            choices += [(f"meta l4proto vmap {{ tcp : jump {chain}, udp : return }}", f"-g {chain}")]
        return self.dice.choice(choices)

    def rule(self, chains: list[str]) -> str:
        protocol = self.dice.choice(["tcp", "udp"])
        # nft refuses a rule that names two protocols.
        return self.rule_for(protocol, chains).replace("ct protocol tcp", f"ct protocol {protocol}")

    def rule_for(self, protocol: str, chains: list[str]) -> str:
        tongue = not self.is_nft
        makers: list[Callable[[], Words]] = [self.address, self.link, self.state]
        if self.kind == "nat" and self.dice.random() < 0.75:
            makers = [self.address, self.state]
            tests = [make()[tongue] for make in makers if self.dice.random() < 0.15]
            return " ".join([*tests, self.translation(protocol)])
        makers.insert(0, lambda: self.ports(protocol))
        chosen = sorted(self.dice.sample(range(4), self.dice.choice([1, 2, 2, 3])))
        tests = [makers[index]()[tongue] for index in chosen]
        is_tcp = tests[0].startswith(("tcp ", "-p tcp"))
        return " ".join([*tests, self.action(is_tcp, chains)[tongue]])

    def chain(self, chains: list[str]) -> list[str]:
        return [self.rule(chains) for _ in range(self.dice.randint(1, 5 if self.kind == "nat" else 3))]


def nftables(dice: Random, links: list[str], with_nat: bool) -> str:
    lines = []
    priorities = dice.sample(range(-320, 120, 7), 30)
    for table in range(dice.randint(1, 2)):
        lines += [
            f"table inet t{table} {{",
            f"set ports {{ type inet_service; elements = {{ 88, {dice.choice(PORTS)} }} }}",
        ]
        for ip, kind in (("ip", "ipv4_addr"), ("ip6", "ipv6_addr")):
            pairs = f"{dice.choice(TARGETS[ip])} . tcp . 88, {NETWORKS[ip][0]} . udp . 8001-8003"
            lines += [
                f"set nets-{ip} {{ type {kind}; flags interval; auto-merge; elements = {{ {', '.join(dice.sample(NETWORKS[ip], 2))} }} }}",
                f"set pairs-{ip} {{ type {kind} . inet_proto . inet_service; flags interval; elements = {{ {pairs} }} }}",
            ]
        hooks = [(stage, "filter") for stage in dice.sample(STAGES, dice.randint(1, 2))]
        hooks += [
            (stage, "nat")
            for stage in ("prerouting", "output", "postrouting")
            if with_nat and dice.random() < 0.7
        ]
        for number, (stage, kind) in enumerate(hooks):
            priority = priorities.pop() if kind == "filter" else -101 - 2 * table + dice.choice([0, 10])
            chain_type = "route" if stage == "output" and kind == "filter" and dice.random() < 0.3 else kind
            kind = "raw" if priority < -200 else kind
            policy = "drop" if kind == "filter" and dice.random() < 0.08 else "accept"
            each = [Rules(dice, ip, stage, kind, True, False, links) for ip in ("ip", "ip6")]
            lines += [f"chain sub{number} {{", *dice.choice(each).chain([]), "}"]
            lines += [
                f"chain base{number} {{ type {chain_type} hook {stage} priority {priority}; policy {policy};"
            ]
            lines += [*(rule for rules in each for rule in rules.chain([f"sub{number}"])), "}"]
        lines.append("}")
    family, stage = dice.choice(
        [("netdev", "ingress"), ("bridge", "forward"), ("bridge", "input"), ("bridge", "output")]
    )
    if "wan0" in links and dice.random() < 0.2:
        rules = Rules(dice, "ip", stage, "link", True, False, links)
        device = f'device "{dice.choice(["wan0", "lo"])}" ' * (family == "netdev")
        hook = f"type filter hook {stage} {device}priority 5;"
        lines += [
            f"table {family} edge {{ chain edge {{ {hook}",
            *(rule for rule in rules.chain([]) if "@" not in rule),
            "}",
            "}",
        ]
    return "\n".join([*lines, ""])


def iptables(dice: Random, ip: str, links: list[str], with_nat: bool, has_ipset: bool) -> str:
    """Every table is named, so that loading it takes away the rules that were there."""
    lines = []
    for table, hooks in IPTABLES.items():
        heads, rules = [f"*{table}"], []
        for stage in (STAGES[hook] for hook in hooks):
            is_used = dice.random() < {"nat": 0.7 * with_nat, "filter": 0.4}.get(table, 0.1)
            drops = is_used and table == "filter" and dice.random() < 0.1
            heads.append(f":{stage.upper()} {'DROP' if drops else 'ACCEPT'}")
            if is_used:
                maker, sub = Rules(dice, ip, stage, table, False, has_ipset, links), f"sub-{stage}"
                heads.append(f":{sub} -")
                rules += [f"-A {sub} {rule}" for rule in maker.chain([])]
                rules += [f"-A {stage.upper()} {rule}" for rule in maker.chain([sub])]
        lines += [*heads, *rules, "COMMIT"]
    return "\n".join([*lines, ""])


def ipsets(dice: Random) -> str:
    lines = [
        f"{verb} {name} {kind * (verb == 'create')}"
        for name, kind in IPSETS.items()
        for verb in ("create", "flush")
    ]
    lines += ["add ports 88", f"add ports {dice.choice(PORTS)}"]
    for ip in ("ip", "ip6"):
        lines += [f"add nets-{ip} {network}" for network in dice.sample(NETWORKS[ip], 2)]
        lines += [f"add pairs-{ip} {NETWORKS[ip][0]},{dice.choice(['tcp', 'udp'])}:{port}" for port in PORTS]
    return "\n".join([*lines, ""])
