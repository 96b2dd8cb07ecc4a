"""How the cost grows with the number of stale rules."""

import resource
import time

from bench import meters
from bench.figures import row
from rig import bridged, net
from rig.agent import HTTP_PORT, Agent
from rig.system import eventually, run

FEW, MANY = 2_000, 20_000
MOST_GROWTH = 12


def cost(count: int) -> tuple[float, float]:
    """Seconds of CPU to start, find and announce so many leaks, and to free them."""
    bridged.stale_docker_rules(count)
    agent, slowest = Agent("--interval", "1h", grace=1, forward_grace=1), 0.0

    def found() -> bool:
        nonlocal slowest
        asked = time.monotonic()
        leaks = agent.metric("portleak_leaks")
        assert net.get(HTTP_PORT, "/healthz")[0] == 200
        slowest = max(slowest, time.monotonic() - asked)
        return leaks == count

    eventually(found, 600)
    time.sleep(5)
    finding, before = meters.cpu_ns(agent.process.pid) / 1e9, resource.getrusage(resource.RUSAGE_CHILDREN)
    row(f"{count:,} stale rules: the longest wait for metrics and health", slowest, "s", 5)
    run(*agent.argv("reclaim", "--all", "--yes"), seconds=1800)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    own = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    freeing = own + meters.cpu_ns(agent.process.pid) / 1e9 - finding
    row("  the agent's peak of memory", meters.memory_mib(agent.process.pid, "VmHWM"), "MiB", 192)
    assert agent.metric("portleak_leaks") == 0
    agent.stop()
    agent.webhook.stop()
    return finding, freeing


def measure() -> None:
    bridged.bridge()
    for what, few, many in zip(("finding", "freeing"), cost(FEW), cost(MANY), strict=True):
        row(f"{what} {FEW:,} stale rules", few, "billion")
        row(f"{what} {MANY:,}", many, "billion", MOST_GROWTH * few)
