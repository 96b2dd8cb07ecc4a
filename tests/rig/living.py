"""What a living service on real software is held to, with the agent and without."""

from collections.abc import Callable

from rig.agent import Agent, Cli
from rig.judge import is_no_leak, reclaim_refuses
from rig.system import eventually


def states(cli: Cli, port: int) -> set[str]:
    return {claim["state"] for claim in cli.claims(port)}


def is_left_alone(agent: Agent, port: int, is_there: Callable[[], object]) -> None:
    """portleak sees the port, and neither raises an alarm nor reclaims it."""
    eventually(is_there)
    eventually(lambda: agent.claims(port))
    is_no_leak(agent, port, is_there)
    reclaim_refuses(Cli(), port)
    assert is_there(), "reclaim refused, but changed something"


def is_healthy(agent: Agent, port: int, is_there: Callable[[], object]) -> None:
    """It is left alone, and `ports` calls it healthy."""
    is_left_alone(agent, port, is_there)
    assert states(agent, port) == {"healthy"}
    assert states(Cli(), port) == {"healthy"}
