"""Rules in the shape of kube-proxy's iptables mode, as lines for iptables-restore."""

from collections.abc import Iterable, Iterator

from rig.system import run

ENDPOINTS = 3
RULES_PER_SERVICE = 1 + 3 * ENDPOINTS

BASE = (
    ":KUBE-SERVICES -",
    ":KUBE-MARK-MASQ -",
    "-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000",
    "-A PREROUTING -j KUBE-SERVICES",
    "-A OUTPUT -j KUBE-SERVICES",
)


def services(count: int, unchanged: int = 0) -> Iterator[str]:
    """One sync. Like kube-proxy, it writes KUBE-SERVICES anew, and no chain of the first `unchanged`."""
    yield ":KUBE-SERVICES -"
    for number in range(count):
        service, host = f"KUBE-SVC-{number:016X}", f"{number // 250}.{number % 250 + 1}"
        comment = f"-m comment --comment default/service-{number}:http"
        yield f"-A KUBE-SERVICES -d 10.96.{host} -p tcp {comment} -m tcp --dport 80 -j {service}"
        if number < unchanged:
            continue
        yield f":{service} -"
        for left in range(ENDPOINTS, 0, -1):
            endpoint, address = f"KUBE-SEP-{left}{number:015X}", f"10.{200 + left}.{host}"
            yield f":{endpoint} -"
            yield f"-A {service} {comment} -m statistic --mode random --probability {1 / left} -j {endpoint}"
            yield f"-A {endpoint} -s {address} {comment} -j KUBE-MARK-MASQ"
            yield f"-A {endpoint} -p tcp {comment} -m tcp -j DNAT --to-destination {address}:8080"


def restore(lines: Iterable[str], tool: str) -> None:
    """Adds to the NAT table."""
    chains_first = sorted(lines, key=lambda line: not line.startswith(":"))
    run(f"{tool}-restore", "--noflush", stdin="\n".join(["*nat", *chains_first, "COMMIT\n"]), seconds=900)
