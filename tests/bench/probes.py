"""What the probes cost other programs, and what the agent costs on a host with many sockets."""

import time
from pathlib import Path
from subprocess import DEVNULL

from bench import kube_proxy, meters
from bench.figures import row
from rig import net
from rig.agent import Agent, Cli
from rig.shaped import Leaky
from rig.system import Background, eventually, run

OPERATIONS = {"bind": "bind, listen, close", "connect": "connect, accept, close", "fork": "fork, exit"}
MOST_OVERHEAD = {"bind": 1.25, "connect": 1.02, "fork": 1.02}
LISTENERS = 1000


def default_agent() -> Agent:
    agent = Agent(grace=10, forward_grace=60)
    time.sleep(5)
    return agent


def baselines_and_bcc() -> dict[str, float]:
    alone = {operation: meters.cost_of(operation) for operation in OPERATIONS}
    tools = [Background(f"{tool}-libbpf", stdout=DEVNULL) for tool in ("bindsnoop", "solisten", "exitsnoop")]
    eventually(lambda: all("poll" in Path(f"/proc/{tool.pid}/wchan").read_text() for tool in tools))
    time.sleep(2)
    for operation, name in OPERATIONS.items():
        row(f"{name}: alone", alone[operation] / 1000, "thousand")
        traced = meters.cost_of(operation, *(tool.pid for tool in tools))
        row(f"{name}: with bcc", traced / alone[operation], "times")
    for tool in tools:
        assert tool.running
        tool.kill()
    return alone


def overhead(agent: Agent, alone: dict[str, float]) -> None:
    before = agent.metric("portleak_events_total", event="bind")
    for operation, name in OPERATIONS.items():
        cost = meters.cost_of(operation, agent.process.pid)
        row(f"{name}: with portleak", cost / alone[operation], "times", MOST_OVERHEAD[operation])
    uncounted = meters.ROUNDS["bind"] - (agent.metric("portleak_events_total", event="bind") - before)
    row("events lost or not counted", max(uncounted, 0) + agent.metric("portleak_events_lost_total"), "", 0)


def memory_after_scrapes(pid: int, port: int) -> float:
    for _ in range(3):
        eventually(lambda: net.get(port, "/metrics", seconds=60)[0] == 200)
    return meters.memory_mib(pid)


def grace_to_webhook(agent: Agent) -> float:
    container = Leaky(8000)
    time.sleep(2)
    died = time.monotonic()
    container.die()
    agent.webhook.wait_for("firing", 8000)
    container.server.kill()
    agent.webhook.wait_for("resolved", 8000)
    return agent.webhook.arrivals[0] - died - agent.grace


def busy_node(agent: Agent) -> None:
    pid, holders = agent.process.pid, meters.hold_listeners(LISTENERS)
    peer = meters.listing_millions(["ss", "-tulpn"], LISTENERS)
    row("1,000 listeners among 50,000 descriptors: ss -tulpn", peer, "million")
    warm = meters.listing_millions(agent.argv("ports"), LISTENERS)
    row("  portleak ports, with the agent", warm, "million", peer / 10)
    cold = meters.listing_millions(Cli().argv("ports"), LISTENERS)
    row("  portleak ports, without it", cold, "million", peer / 2)

    exporter = Background("prometheus-node-exporter", "--web.listen-address=127.0.0.1:9100")
    peer = memory_after_scrapes(exporter.pid, 9100)
    exporter.kill()
    row("resident memory: node_exporter", peer, "MiB")
    resident = memory_after_scrapes(pid, 19642)
    row("  portleak", resident, "MiB", peer)
    row("  portleak at its peak", meters.memory_mib(pid, "VmHWM"), "MiB", 64)
    row("idle CPU", meters.idle_percent(pid), "%", 0.5)
    row("from the end of the grace to the webhook", grace_to_webhook(agent), "s", 1)

    kube_proxy.restore(
        [*kube_proxy.BASE, *kube_proxy.services(range(20_000 // kube_proxy.RULES_PER_SERVICE))]
    )
    time.sleep(20)
    row("idle CPU with 20,000 kube-proxy rules", meters.idle_percent(pid), "%", 0.5)
    run("nft", "flush", "ruleset", seconds=900)

    holders.kill()
    time.sleep(2)
    many = 10 * LISTENERS
    meters.hold_listeners(many)
    larger = meters.listing_millions(agent.argv("ports"), many)
    row("ten times that node: portleak ports, with the agent", larger / warm, "times", 12)
    row(
        "  portleak ports, without it", meters.listing_millions(Cli().argv("ports"), many) / cold, "times", 12
    )
    row("  resident memory", memory_after_scrapes(pid, 19642) / resident, "times", 12)


def measure() -> None:
    for kind, place in (("tracefs", "kernel/tracing"), ("debugfs", "kernel/debug"), ("bpf", "fs/bpf")):
        run("mount", "-t", kind, kind, f"/sys/{place}")
    # Rounds compare only without earlier rounds' TIME_WAIT entries, and with the same page tables to copy.
    run("sysctl", "net.ipv4.tcp_max_tw_buckets=0", "kernel.randomize_va_space=0", "fs.file-max=1000000")
    for operation in OPERATIONS:
        run(meters.LOAD, operation, 100)
    time.sleep(15)  # the kernel is still finishing its boot

    alone, agent = baselines_and_bcc(), default_agent()
    overhead(agent, alone)
    busy_node(agent)
