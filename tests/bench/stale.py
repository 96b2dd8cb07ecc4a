"""How the cost grows with the number of stale rules."""

import time

from bench.figures import against, row
from bench.meters import AGENT_CGROUP, instructions, memory_mib, metered_agent, own_cgroup
from rig import bridged, net
from rig.agent import HTTP_PORT, Agent
from rig.api_server import ApiServer
from rig.shaped import CGROUPS
from rig.system import Background, eventually, run

FEW = 2_000
MANY = 20_000
MOST_GROWTH = 12
COMMAND_CGROUP = CGROUPS / "reclaim"


def finding(agent: Agent, count: int) -> float:
    """Billions of instructions for a running agent to find and announce so many leaks."""
    run("nft", "flush", "ruleset")
    bridged.stale_docker_rules(count)
    before = instructions(AGENT_CGROUP)
    waits = []

    def found() -> bool:
        asked = time.monotonic()
        leaks = agent.metric("portleak_leaks")
        assert net.get(HTTP_PORT, "/healthz")[0] == 200
        waits.append(time.monotonic() - asked)
        return leaks == count

    # A question about a free port stands in for the routine look, whose moment would vary.
    Background(*agent.argv("ports", 1))
    eventually(found, 600)
    time.sleep(5)
    row(f"{count:,} rules: longest wait for metrics and health", max(waits), "s", 5)
    return (instructions(AGENT_CGROUP) - before) / 1e9


def freeing(agent: Agent) -> float:
    """Billions of instructions for the command and the agent together."""
    launcher = own_cgroup(COMMAND_CGROUP)
    before = instructions(AGENT_CGROUP) + instructions(COMMAND_CGROUP)
    run(*launcher, *agent.argv("reclaim", "--all", "--yes"), seconds=1800)
    spent = instructions(AGENT_CGROUP) + instructions(COMMAND_CGROUP) - before
    assert agent.metric("portleak_leaks") == 0
    return spent / 1e9


def measure() -> None:
    bridged.bridge()
    ApiServer([])
    agent = metered_agent("--interval", "1h", grace=1, forward_grace=1)
    time.sleep(5)
    finding_few = finding(agent, FEW)
    freeing_few = freeing(agent)
    time.sleep(5)  # it is still announcing their ends

    few = f"{FEW:,} rules"
    against(f"finding {MANY:,} stale rules", finding(agent, MANY), "billion", few, finding_few, MOST_GROWTH)
    against(f"freeing {MANY:,} stale rules", freeing(agent), "billion", few, freeing_few, MOST_GROWTH)
    row("the agent's peak of resident memory", memory_mib(agent.process.pid, "VmHWM"), "MiB", 192)
