"""Readings. The guest has one CPU and counts a nanosecond for each instruction."""

import re
from pathlib import Path

from rig import api_server
from rig.agent import Agent
from rig.launchers import in_cgroup
from rig.shaped import CGROUPS

AGENT_CGROUP = CGROUPS / "portleak"


def metered_agent(*flags: object, grace: float = 10, forward_grace: float = 60) -> Agent:
    """With Events on and the default graces, in `AGENT_CGROUP`. The caller has started an `ApiServer`."""
    launcher = own_cgroup(AGENT_CGROUP)
    return Agent(*flags, grace=grace, forward_grace=forward_grace, launcher=launcher, env=api_server.ENV)


def own_cgroup(cgroup: Path) -> tuple[str, ...]:
    """A launcher."""
    cgroup.mkdir(exist_ok=True)
    return in_cgroup(cgroup)


def instructions(cgroup: Path) -> int:
    """So far, with those of threads and children that have ended."""
    return 1000 * int(re.findall(r"usage_usec (\d+)", (cgroup / "cpu.stat").read_text())[0])


def memory_mib(pid: int, field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024
