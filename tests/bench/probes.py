"""What the probes cost other programs, and what `portleak ports` costs on a host with many sockets."""

import re
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from bench.figures import against, row
from bench.meters import AGENT_CGROUP, instructions, metered_agent, own_cgroup
from rig import net
from rig.agent import Agent, Cli
from rig.api_server import ApiServer
from rig.shaped import CGROUPS
from rig.system import Background, eventually, run, scratch

LOAD = "/job/load"
OPERATIONS = {"bind": "bind, listen, close", "connect": "connect, accept, close", "fork": "fork, exit"}
ROUNDS = {"bind": 20_000, "connect": 4_000, "fork": 3_000, "flood": 10_000}
MOST_OVERHEAD = {"bind": 1.15, "connect": 1.02, "fork": 1.02}
DROPPED_PORT = 9001
HELD_PORTS = range(20_000, 21_000)
BCC_CGROUP = CGROUPS / "bcc"


def thousands(operation: str, tracer: Path | None = None) -> float:
    """Instructions for one round, with what the cgroup `tracer` does meanwhile and in the 2 s after it."""
    spent = int(run(LOAD, operation, ROUNDS[operation]).out)
    if tracer:
        before = instructions(tracer)
        time.sleep(2)
        spent += instructions(tracer) - before
    return spent / ROUNDS[operation] / 1000


def with_bcc(alone: dict[str, float]) -> None:
    programs = ("bindsnoop-libbpf", "solisten-libbpf", "exitsnoop-libbpf")
    tools = [Background(*own_cgroup(BCC_CGROUP), name, stdout=subprocess.DEVNULL) for name in programs]
    eventually(lambda: all("poll" in Path(f"/proc/{tool.pid}/wchan").read_text() for tool in tools))
    time.sleep(2)
    for operation, name in OPERATIONS.items():
        cost = thousands(operation, BCC_CGROUP)
        against(f"{name}: with bcc", cost, "thousand", "alone", alone[operation], None)
    for tool in tools:
        assert tool.running
        tool.kill()


def with_portleak(agent: Agent, alone: dict[str, float]) -> None:
    before = agent.metric("portleak_events_total", event="bind")
    for operation, name in OPERATIONS.items():
        cost = thousands(operation, AGENT_CGROUP)
        against(
            f"{name}: with portleak", cost, "thousand", "alone", alone[operation], MOST_OVERHEAD[operation]
        )
    uncounted = ROUNDS["bind"] - (agent.metric("portleak_events_total", event="bind") - before)
    row("events lost or not counted", max(uncounted, 0) + agent.metric("portleak_events_lost_total"), "", 0)


def wakeups(agent: Agent) -> int:
    tasks = Path(f"/proc/{agent.process.pid}/task").glob("*/status")
    return sum(int(re.findall(r"\nvoluntary_ctxt_switches:\s*(\d+)", it.read_text())[0]) for it in tasks)


def flood(agent: Agent, alone: float) -> None:
    """Every packet is a new attempt on a claimed port, which is the most work for the probe."""
    with net.listener(DROPPED_PORT):
        agent.text("doctor")
        time.sleep(3)
        woken, spent = [], []
        # One of the agent's own timers may fall into a flood, but not into both.
        for _ in range(2):
            before = wakeups(agent)
            spent.append(thousands("flood"))
            woken.append(wakeups(agent) - before)
        row("times that the agent wakes in a flood", min(woken), "", 0)
        against("a dropped SYN: with portleak", min(spent), "thousand", "alone", alone, 1.1)
        row("attempts not counted", 2 * ROUNDS["flood"] - agent.metric("portleak_turned_away_total"), "", 0)


def listing_millions(argv: Sequence[str]) -> float:
    """The median of three runs, after one that reads the program from disk. It must list every port."""
    listing = scratch() / "listing"
    times = []
    for _ in range(4):
        # So that the agent cannot answer from what it remembers.
        net.listener(8000, "127.0.0.1").close()
        with listing.open("w") as output:
            started = time.monotonic_ns()
            subprocess.run(argv, stdout=output, check=True)
            times.append(time.monotonic_ns() - started)
    shown = set(map(int, re.findall(r"\b\d{5}\b", listing.read_text())))
    assert shown >= set(HELD_PORTS), f"{argv} left ports out"
    return sorted(times[1:])[1] / 1e6


def listings(agent: Agent) -> None:
    holders = Background(LOAD, "hold", len(HELD_PORTS) // 10)
    eventually(lambda: "holding" in holders.output, 300)
    time.sleep(5)
    peers = listing_millions(["ss", "-tulpn"])
    cost = listing_millions(agent.argv("ports"))
    against("portleak ports, with the agent", cost, "million", "ss -tulpn", peers, 0.1)
    agent.stop()
    cost = listing_millions(Cli().argv("ports"))
    against("portleak ports, without the agent", cost, "million", "ss -tulpn", peers, 0.5)


def measure() -> None:
    for kind, place in (("tracefs", "kernel/tracing"), ("debugfs", "kernel/debug"), ("bpf", "fs/bpf")):
        run("mount", "-t", kind, kind, f"/sys/{place}")
    # Rounds compare only without earlier rounds' TIME_WAIT entries.
    run("sysctl", "net.ipv4.tcp_max_tw_buckets=0", "fs.file-max=1000000")
    ApiServer([])
    for operation in OPERATIONS:
        run(LOAD, operation, 100)
    time.sleep(15)  # the kernel is still finishing its boot

    # Whatever else the guest does in a run would make every tracer look cheaper.
    alone = {operation: min(thousands(operation), thousands(operation)) for operation in OPERATIONS}
    rule = f"tcp dport {DROPPED_PORT} ct state new drop"
    filters = f"table ip flood {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}"
    with_bcc(alone)
    run("nft", filters)
    flood_alone = min(thousands("flood"), thousands("flood"))
    run("nft", "flush", "ruleset")
    agent = metered_agent()
    time.sleep(5)
    with_portleak(agent, alone)
    run("nft", filters)
    flood(agent, flood_alone)
    run("nft", "flush", "ruleset")
    listings(agent)
