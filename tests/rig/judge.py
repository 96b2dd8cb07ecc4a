"""What every leak and every look-alike is held to: by the agent, by a cold scan and by `reclaim`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rig import alarmist
from rig.agent import Agent, Cli
from rig.engines import Container
from rig.system import Json, eventually, run

BYSTANDER = "PREROUTING -d 192.0.2.1 -p tcp --dport 7 -j DNAT --to-destination 192.0.2.2:7"
"""An administrator's rule, which `reclaim` must leave alone."""


def engine_agent(*flags: object, grace: float = 3) -> Agent:
    """An agent for a case that leaks a rule or a flow. Its graces have to cover the engine's healthy work."""
    return Agent("--interval", "5s", *flags, grace=grace, forward_grace=grace + 2)


def socket_agent() -> Agent:
    """An agent for a case that leaks a socket. The default forward grace covers a container's slow start."""
    return Agent("--interval", "5s", grace=3, forward_grace=60)


def patient_agent() -> Agent:
    """An agent for a look-alike. An emulated engine needs the default grace for a healthy teardown."""
    return Agent(grace=10, forward_grace=20)


@dataclass
class Leak:
    """The one leak that a case has caused. `exists` asks the system's own tools whether it is there."""

    agent: Agent
    kind: str
    port: int
    owner: Container
    exists: Callable[[], object]
    protocol: str = "tcp"
    misroutes_to: str | None = None

    def is_found(self, cold: Literal["owner", "port", "nothing"] = "port") -> Json:
        """The agent announces it unasked. `cold` is the least that a scan with no history has to find."""
        eventually(self.exists)
        announced = self.agent.webhook.wait_for("firing", self.port)["leak"]
        assert (announced["owner"] or {}).get("id") == self.owner.id, announced
        leak = eventually(self._as_the_agent_reports_it)
        metrics = self.agent.metrics()
        assert metrics.total("portleak_leaks") == metrics.total("portleak_leaks", kind=self.kind) == 1
        assert metrics.total("portleak_leak_info", port=self.port, kind=self.kind) == 1
        assert metrics.total("portleak_leak_misrouting", port=self.port) == bool(self.misroutes_to)

        for seen in Cli().leaks() if cold == "nothing" else [self._only_leak(Cli())]:
            blamed = seen["owner"] and seen["owner"]["id"]
            assert blamed == self.owner.id or (blamed is None and cold != "owner"), seen
        return leak

    def _only_leak(self, cli: Cli) -> Json:
        leak = cli.only_leak()
        assert (leak["kind"], leak["protocol"], leak["port"]) == (self.kind, self.protocol, self.port), leak
        assert leak["remedy"]["summary"]
        return leak

    def _as_the_agent_reports_it(self) -> Json:
        leak = self._only_leak(self.agent)
        assert leak["owner"], leak
        assert Container(leak["owner"]["id"], leak["owner"]["name"]) == self.owner, leak
        assert (leak["misroutes_to"] or {}).get("name") == self.misroutes_to, leak
        return leak

    def is_reclaimed(self) -> Json:
        """`reclaim` plans without touching anything, then frees the port and nothing else."""
        target = f"{self.port}/{self.protocol}"
        assert self.agent.json("reclaim", target)["outcome"] == "planned"
        assert self.exists(), "reclaim changed something without --yes"
        run("iptables", "-t", "nat", "-A", *BYSTANDER.split())
        report = self.agent.json("reclaim", target, "--yes")
        assert report["outcome"] == "done"
        assert not self.exists(), "reclaim says done, but the leak is still there"
        run("iptables", "-t", "nat", "-D", *BYSTANDER.split())
        self.clears()
        return report

    def is_not_reclaimed(self) -> Json:
        refusal = reclaim_refuses(self.agent, self.port, self.protocol)
        assert self.exists(), "reclaim refused, but changed something"
        return refusal

    def clears(self) -> None:
        """The leak ends, and was announced and counted exactly once."""
        self.agent.webhook.wait_for("resolved", self.port)
        eventually(self.agent.finds_nothing)
        metrics = self.agent.metrics()
        assert self.agent.webhook.history() == [("firing", self.port), ("resolved", self.port)]
        assert metrics.total("portleak_leaks") == 0
        assert metrics.total("portleak_leaks_detected_total") == 1
        assert not metrics.series("portleak_leak_info")


def reclaim_refuses(cli: Cli, port: int, protocol: str = "tcp") -> Json:
    report = cli.json("reclaim", f"{port}/{protocol}", "--yes", status=1)
    assert report["outcome"] == "refused"
    (refused,) = report["ports"]
    assert refused["refusal"] and not refused["done"]
    return refused["refusal"]


def is_no_leak(
    agent: Agent,
    port: int,
    looks_abandoned: Callable[[], object],
    protocol: str = "tcp",
    needs_history: bool = False,
) -> None:
    """Neither the agent nor a cold scan raises an alarm, and `reclaim` refuses the port.
    There is no cold scan if only its history tells the port from a leak."""
    eventually(looks_abandoned)
    agent.stays_quiet()
    assert needs_history or Cli().finds_nothing()
    reclaim_refuses(agent, port, protocol)
    assert looks_abandoned(), "reclaim refused, but changed something"
    alarmist.spares(agent, port, looks_abandoned)
