"""Container-shaped processes with an address on a bridge, and each engine's rules written for them."""

import base64
import hashlib
import os
import socket
from typing import Protocol

from rig import net
from rig.shaped import Shaped
from rig.system import defer, run, sh

HOST, HOST6 = "10.77.0.1", "fd00:77::1"
TO_LOCAL = "-m addrtype --dst-type LOCAL -j"


def bridge() -> None:
    """Makes the bridge. It and every rule are gone again when the case ends."""
    sh(f"""
        ip link add br77 address 02:00:00:00:77:01 up type bridge
        ip address add {HOST}/24 dev br77
        ip address add {HOST6}/64 dev br77 nodad
    """)
    defer(sh, "ip link del br77; nft flush ruleset")
    defer(empty_legacy_tables)


def empty_legacy_tables() -> None:
    """They cannot be unloaded once they have been used."""
    for tool in ("iptables-legacy", "ip6tables-legacy"):
        sh(f"{tool}-save | sed -n 's/^\\(:[A-Z]*\\) DROP/\\1 ACCEPT/p; /^[*C]/p' | {tool}-restore")


def _serve(name: str) -> None:
    net.serve(socket.create_server(("::", 80), family=socket.AF_INET6, dualstack_ipv6=True), name)


class Bridged(Shaped):
    """Its addresses end in `number`, from 2 to 99, and its web server on port 80 answers with its id."""

    def __init__(self, number: int, path: str = "system.slice/docker-{id}.scope", addressed: bool = True):
        super().__init__(path)
        self.address, self.address6 = f"10.77.0.{number}", f"fd00:77::{number}"
        self.pid = pid = self.start(lambda: os.unshare(os.CLONE_NEWNET), lambda: _serve(self.id)).pid
        link = f"link add v{pid} up master br77 type veth peer eth0 address 02:00:00:00:77:{number:02}"
        run("ip", *link.split(), "netns", pid)
        self.add_addresses(*((self.address, self.address6) if addressed else ()))

    def add_addresses(self, *addresses: str) -> None:
        lines = [f"address add {one}/{'64 nodad' if ':' in one else '24'} dev eth0" for one in addresses]
        inside = "\n".join(["link set eth0 up", *lines])
        run("nsenter", "--net", "--target", self.pid, "ip", "-batch", "-", stdin=inside)

    def sh(self, script: str) -> None:
        """Runs the host's programs in its network."""
        run("nsenter", "--net", "--target", self.pid, "sh", "-ec", script)

    def answers(self, port: int, host: str = HOST) -> bool:
        return net.answer(port, host) == self.id


class Target(Protocol):
    """What a rule leads to, and is named after."""

    id: str
    address: str
    address6: str


def ruleset() -> list[str]:
    """Every NAT rule of both backends, without counters, sorted."""
    listing = sh("""
        nft --stateless list ruleset 2> /dev/null | grep -v ' xt ' || true
        for tool in ip{,6}tables-{nft,legacy}; do $tool-save | grep '^-A' | sed "s/^/$tool /"; done
    """)
    return sorted(line.strip() for line in listing.out.splitlines())


def _iptables(tool: str, entrance: str, chain: str, *rules: str) -> None:
    present = run(f"{tool}-save").out
    lines = [f"-N {name}" for name in {entrance, chain} if f":{name} " not in present]
    if f":{entrance} " not in present:
        lines += [f"-A {hook} {TO_LOCAL} {entrance}" for hook in ("PREROUTING", "OUTPUT")]
    run(f"{tool}-restore", "--noflush", stdin="\n".join(["*nat", *lines, *rules, "COMMIT\n"]))


def _nft(table: str, hooks: tuple[str, str], entrance: str, *statements: str) -> None:
    lines = [f"add table {table}", f"add chain {table} {entrance}"]
    for chain, hook in zip(hooks, ("prerouting", "output"), strict=True):
        lines += [
            f"add chain {table} {chain} {{ type nat hook {hook} priority -100; }}",
            f"flush chain {table} {chain}",
            f"add rule {table} {chain} fib daddr type local jump {entrance}",
        ]
    run("nft", "-f", "-", stdin="\n".join([*lines, *statements, ""]))


def _crio_hash(text: str) -> str:
    return base64.b32encode(hashlib.sha256(text.encode()).digest()).decode()[:16]


def docker_iptables(to: Target, port: int, tool: str = "iptables-nft", protocol: str = "tcp") -> None:
    target = f"[{to.address6}]" if tool.startswith("ip6") else to.address
    rule = f"-A DOCKER ! -i br77 -p {protocol} --dport {port} -j DNAT --to-destination {target}:80"
    _iptables(tool, "DOCKER", "DOCKER", rule)


def stale_docker_rules(count: int, tool: str = "iptables-nft") -> None:
    """Each is a leak of its own, and leads to an address on the bridge that nothing has."""
    rule = "-A DOCKER ! -i br77 -p tcp --dport {} -j DNAT --to-destination 10.77.0.{}:80"
    _iptables(tool, "DOCKER", "DOCKER", *(rule.format(20_000 + at, 100 + at % 100) for at in range(count)))


def docker_nftables(to: Target, port: int) -> None:
    table, chain = "ip6 docker-bridges", "nat-prerouting-and-output"
    rule = f"iifname != br77 ip6 saddr != fe80::/10 tcp dport {port} counter dnat to [{to.address6}]:80"
    _nft(table, ("nat-PREROUTING", "nat-OUTPUT"), chain, f"add rule {table} {chain} {rule} comment DNAT")


def nerdctl(to: Target, port: int, tool: str = "iptables-nft") -> None:
    """portmap under iptables, with the id that nerdctl gives it."""
    chain = f"CNI-DN-{to.id[:21]}"
    comment = f'-m comment --comment "dnat name: \\"bridge\\" id: \\"default-{to.id}\\""'
    jump = f"-A CNI-HOSTPORT-DNAT -p tcp {comment} -m multiport --dports {port} -j {chain}"
    dnat = f"-A {chain} -p tcp --dport {port} -j DNAT --to-destination {to.address}:80"
    _iptables(tool, "CNI-HOSTPORT-DNAT", chain, jump, dnat)


def portmap_nftables(to: Target, port: int) -> None:
    rule = f'add rule ip cni_hostport hostports tcp dport {port} dnat to {to.address}:80 comment "{to.id}"'
    _nft("ip cni_hostport", ("prerouting", "output"), "hostports", rule)


def netavark_nftables(to: Target, port: int) -> None:
    """As netavark 2.1 writes it, with a conntrack mark."""
    table, entrance, chain = "inet netavark", "NETAVARK-HOSTPORT-DNAT", "nv_2f259bab_10_77_0_0_nm24_dnat"
    dnat = f"ct mark set meta mark | 0x1000 dnat ip to {to.address}:80"
    _nft(
        table,
        ("PREROUTING", "OUTPUT"),
        entrance,
        f"add chain {table} {chain}",
        f"add rule {table} {entrance} tcp dport {port} jump {chain}",
        f"add rule {table} {chain} tcp dport {port} {dnat}",
    )


def netavark_nftables_range(to: Target, ports: range) -> None:
    """One rule for the whole range, on the bridge's address. netavark itself writes one for each port."""
    table, entrance, chain = "inet netavark", "NETAVARK-HOSTPORT-DNAT", "nv_2f259bab_10_77_0_0_nm24_dnat"
    match = f"ip daddr {HOST} tcp dport {ports[0]}-{ports[-1]}"
    _nft(
        table,
        ("PREROUTING", "OUTPUT"),
        entrance,
        f"add chain {table} {chain}",
        f"add rule {table} {entrance} {match} jump {chain}",
        f"add rule {table} {chain} {match} dnat ip to {to.address}",
    )


def netavark_nftables_rule_per_port(to: Target, ports: range) -> None:
    """A range as netavark writes it: one jump, and a rule for each port."""
    table, entrance, chain = "inet netavark", "NETAVARK-HOSTPORT-DNAT", "nv_2f259bab_10_77_0_0_nm24_dnat"
    _nft(
        table,
        ("PREROUTING", "OUTPUT"),
        entrance,
        f"add chain {table} {chain}",
        f"add rule {table} {entrance} tcp dport {ports[0]}-{ports[-1]} jump {chain}",
        *(f"add rule {table} {chain} tcp dport {port} dnat ip to {to.address}:{port}" for port in ports),
    )


def netavark_iptables_range(to: Target, ports: range, shift: int, protocol: str = "tcp") -> None:
    """One rule that sends each port to the one `shift` above it."""
    entrance, chain = "NETAVARK-HOSTPORT-DNAT", "NETAVARK-DN-1D8721804F16F"
    match = f"-p {protocol} --dport {ports[0]}:{ports[-1]}"
    jump = f'-A {entrance} {match} -m comment --comment "dnat name: podman id: {to.id}" -j {chain}'
    target = f"{to.address}:{ports[0] + shift}-{ports[-1] + shift}/{ports[0]}"
    _iptables("iptables-nft", entrance, chain, jump, f"-A {chain} {match} -j DNAT --to-destination {target}")


def crio_iptables(to: Target, port: int) -> None:
    chain = "KUBE-HP-" + _crio_hash(f"{to.id}{port}TCP")
    match = f'-m comment --comment "k8s_shop_prod_0f9e_0 hostport {port}" -m tcp -p tcp'
    jump = f"-I KUBE-HOSTPORTS {match} --dport {port} -j {chain}"
    dnat = f"-A {chain} {match} -j DNAT --to-destination={to.address}:80"
    _iptables("iptables-nft", "KUBE-HOSTPORTS", chain, jump, dnat)


def crio_nftables(to: Target, port: int) -> None:
    named = "ip crio-hostports hostports"
    _nft(
        "ip crio-hostports",
        ("prerouting", "output"),
        "hostports",
        f"add map {named} {{ type inet_proto . inet_service : ipv4_addr . inet_service; }}",
        f"flush chain {named}",
        f"add rule {named} dnat ip addr . port to meta l4proto . th dport map @hostports",
        f'add element {named} {{ tcp . {port} comment "{_crio_hash(to.id)}" : {to.address} . 80 }}',
    )
