"""What the agent costs beside node_exporter, on a node with 110 pods and on one with ten times as many."""

import time
from collections.abc import Callable

from bench.figures import against, row
from bench.meters import AGENT_CGROUP, instructions, memory_mib, metered_agent, own_cgroup
from bench.pods import Node, Pod, Size, brief_container
from rig import api_server, net
from rig.agent import HTTP_PORT
from rig.shaped import CGROUPS
from rig.system import Background, eventually

USUAL = Size(pods=110, host_ports=20, rules=5_000, flows=20_000)
LARGE = Size(pods=1_100, host_ports=200, rules=20_000, flows=200_000)
EXPORTER_PORT = 9100
EXPORTER_CGROUP = CGROUPS / "node_exporter"
SCRAPE_INTERVAL = 15
SETTLING = 35
"""Seconds. For 30 of them the agent still asks the engines about a new container."""


class Contest:
    """The agent and node_exporter on one node, each in a cgroup of its own."""

    def __init__(self, size: Size, tool: str):
        self.node = Node(size, tool)
        self.api = api_server.ApiServer([api_server.pod(pod.name) for pod in self.node.pods])
        self.agent = metered_agent()
        address = f"--web.listen-address=127.0.0.1:{EXPORTER_PORT}"
        self._exporter = Background(*own_cgroup(EXPORTER_CGROUP), "prometheus-node-exporter", address)
        eventually(lambda: net.get(EXPORTER_PORT, "/metrics")[0] == 200)
        time.sleep(SETTLING)

    def cpu(
        self, what: str, at_most: float, seconds: int = 60, work: Callable[[], object] = lambda: None
    ) -> None:
        """Every 15 s both are scraped, and `work` is called."""
        began = time.monotonic()
        own_before = instructions(AGENT_CGROUP)
        peers_before = instructions(EXPORTER_CGROUP)
        for end in range(SCRAPE_INTERVAL, seconds + 1, SCRAPE_INTERVAL):
            for port in (HTTP_PORT, EXPORTER_PORT):
                assert net.get(port, "/metrics")[0] == 200
            work()
            time.sleep(max(0, began + end - time.monotonic()))
        one_percent = (time.monotonic() - began) * 1e7
        own = (instructions(AGENT_CGROUP) - own_before) / one_percent
        peers = (instructions(EXPORTER_CGROUP) - peers_before) / one_percent
        against(what, own, "%", "node_exporter", peers, at_most)

    def full_look(self) -> None:
        """The agent's own share of `portleak doctor`, which asks it for a full look."""
        before = instructions(AGENT_CGROUP)
        self.agent.text("doctor")
        time.sleep(1)
        row("one full look", (instructions(AGENT_CGROUP) - before) / 1e6, "million")

    def memory(self) -> None:
        own = self.agent.process.pid
        peer = self._exporter.pid
        for what, field, at_most in (
            ("resident memory", "VmRSS", 1),
            ("  of that anonymous", "RssAnon", None),
        ):
            against(what, memory_mib(own, field), "MiB", "node_exporter", memory_mib(peer, field), at_most)

    def sees_every_port(self) -> None:
        """An agent that is cheap because it is blind must not pass."""
        claims = [claim for claim in self.agent.json("ports")["ports"] if claim["owner"]]
        seen = {(claim["port"], claim["state"], claim["owner"]["id"]) for claim in claims}
        assert seen == {(pod.port, "healthy", pod.sandbox) for pod in self.node.published}, seen
        assert not self.agent.metrics().sources_down()

    def tells_and_frees(self, dead: Pod) -> None:
        webhook = self.agent.webhook
        assert webhook.wait_for("firing", dead.port, 30)["leak"]["owner"]["id"] == dead.sandbox
        assert self.agent.json("reclaim", dead.port, "--yes")["outcome"] == "done"
        eventually(
            lambda: {reason for reason, _ in self.api.told()} == {"HostPortLeaked", "HostPortReleased"}
        )
        eventually(lambda: webhook.history() == [("firing", dead.port), ("resolved", dead.port)])


def usual(tool: str) -> None:
    contest = Contest(USUAL, tool)
    contest.cpu("110 pods, idle", 0.2)
    contest.cpu("a 5 s container every 15 s", 1, work=lambda: brief_container(5))
    contest.sees_every_port()

    dead = contest.node.published[1]
    dead.die()
    contest.cpu("a dead pod's rule in its grace", 1, seconds=45)
    contest.tells_and_frees(dead)

    # The agent sees a sync up to 15 s later. So this row is the last, and begins with one under way.
    contest.node.sync_services()
    time.sleep(SCRAPE_INTERVAL)
    contest.cpu("a kube-proxy sync every 15 s", 1, work=contest.node.sync_services)
    contest.full_look()
    contest.memory()


def large() -> None:
    contest = Contest(LARGE, "iptables-nft")
    contest.cpu("1,100 pods, idle", 0.75)
    contest.full_look()
    contest.memory()
    contest.sees_every_port()
    assert not contest.agent.webhook.accepted
