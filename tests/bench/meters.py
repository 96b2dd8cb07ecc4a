"""Readings. The guest has one CPU and counts a nanosecond for each instruction."""

import re
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from rig.system import Background, eventually, run, scratch

LOAD = "/job/load"
ROUNDS = {"bind": 20_000, "connect": 4_000, "fork": 3_000}
FIRST_HELD_PORT = 20_000


def cpu_ns(*pids: int) -> int:
    threads = [stat for pid in pids for stat in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(stat.read_text().split()[0]) for stat in threads)


def memory_mib(pid: int, field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def cost_of(operation: str, *watchers: int) -> float:
    """Instructions for one round, with what the watchers do meanwhile and in the 2 s after it."""
    elapsed = int(run(LOAD, operation, ROUNDS[operation]).out)
    before = cpu_ns(*watchers)
    time.sleep(2)
    return (elapsed + cpu_ns(*watchers) - before) / ROUNDS[operation]


def idle_percent(pid: int, seconds: int = 60) -> float:
    before = cpu_ns(pid)
    time.sleep(seconds)
    return (cpu_ns(pid) - before) / seconds / 1e7


def hold_listeners(count: int) -> Background:
    holders = Background(LOAD, "hold", count // 10)
    eventually(lambda: "holding" in holders.output, 300)
    time.sleep(5)
    return holders


def listing_millions(argv: Sequence[str], listeners: int) -> float:
    """The median of three runs, after one that reads the program from disk. It must list every port."""
    listing, times = scratch() / "listing", []
    for _ in range(4):
        with listing.open("w") as output:
            started = time.monotonic_ns()
            subprocess.run(argv, stdout=output, check=True)
            times.append(time.monotonic_ns() - started)
    shown = set(map(int, re.findall(r"\b\d{5}\b", listing.read_text())))
    assert shown >= set(range(FIRST_HELD_PORT, FIRST_HELD_PORT + listeners)), f"{argv} left ports out"
    return sorted(times[1:])[1] / 1e6


def load_kube_proxy_rules(count: int) -> None:
    """Services with two endpoints each, in the five rules that kube-proxy's iptables mode needs for them."""
    chains, rules = ["KUBE-SERVICES"], ["PREROUTING -j KUBE-SERVICES"]
    for index in range(count // 5):
        service, host = f"KUBE-SVC-{index:016X}", f"{index // 250}.{index % 250 + 1}"
        comment = f"-m comment --comment default/service-{index}"
        chains.append(service)
        rules.append(f"KUBE-SERVICES -d 10.96.{host} -p tcp {comment} -m tcp --dport 80 -j {service}")
        for replica, share in enumerate(("-m statistic --mode random --probability 0.5", "")):
            endpoint = f"KUBE-SEP-{replica}{index:015X}"
            chains.append(endpoint)
            rules.append(f"{service} {comment} {share} -j {endpoint}")
            rules.append(f"{endpoint} -p tcp {comment} -j DNAT --to-destination 10.{244 + replica}.{host}:80")
    lines = [
        "*nat",
        *(f":{chain} - [0:0]" for chain in chains),
        *(f"-A {rule}" for rule in rules),
        "COMMIT\n",
    ]
    run("iptables-restore", stdin="\n".join(lines), seconds=900)
