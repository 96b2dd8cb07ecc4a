"""The agent as deploy/ confines it: by the systemd unit, and by the chart's capabilities."""

import ctypes
import os
import re
from collections.abc import Iterable
from pathlib import Path

from rig import net
from rig.agent import HTTP_PORT, Agent, Cli
from rig.catalog import BARE, OTHER_HOSTS, OTHER_KERNELS, SYSTEMD, case
from rig.engines import Docker
from rig.metrics import Metrics
from rig.processes import Process
from rig.shaped import leak
from rig.system import defer, eventually, note, run, sh
from rig.unit import start_unit, unit_property
from rig.webhook import Receiver

NOBODY = 65534
PR_SET_DUMPABLE = 4


def become_nobody() -> None:
    os.setuid(NOBODY)
    # As after an exec. Otherwise its files in /proc would stay root's.
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1)


def use_both_iptables() -> None:
    """Gives the agent a NAT table of each kind to read."""
    for program in ("iptables-legacy", "iptables-nft"):
        run(program, "-t", "nat", "-N", "DEPLOYMENT")
        defer(run, program, "-t", "nat", "-X", "DEPLOYMENT")


@case(SYSTEMD, wide=OTHER_HOSTS)
def systemd_unit() -> None:
    """Under the unit's sandbox the agent sees everything, calls its webhook and outlasts a restart."""
    docker, webhook = Docker(), Receiver()
    use_both_iptables()
    defer(sh, "rm -r /etc/portleak /etc/systemd/system/portleak.service /run/portleak /var/lib/portleak")
    sh(f"""
        mkdir /etc/portleak
        printf 'grace = "2s"\\nwebhook = ["{webhook.url}"]\\n' > /etc/portleak/config.toml
        cp /job/deploy/systemd/portleak.service /etc/systemd/system/
        systemctl daemon-reload
    """)
    defer(run, "journalctl", "-u", "portleak", "-o", "cat", "-n", "20")
    defer(run, "systemctl", "stop", "portleak")
    start_unit("start")
    # systemd's own measure of exposure, from 0 to 100. A unit without a sandbox has 96.
    note(run("systemd-analyze", "security", "--threshold=35", "portleak").out.splitlines()[-1])

    status = Path(f"/proc/{unit_property('MainPID')}/status").read_text()
    # DAC_OVERRIDE, DAC_READ_SEARCH, KILL, NET_ADMIN, SYS_PTRACE, PERFMON and BPF.
    assert f"CapBnd:\t{sum(1 << bit for bit in (1, 2, 5, 12, 19, 38, 39)):016x}" in status

    web = docker.publish("web", 8080)
    eventually(lambda: "web" in run("portleak", "ports").out)
    eventually(lambda: not Metrics(net.get(HTTP_PORT, "/metrics")[1]).sources_down())
    run("portleak", "doctor")
    init = docker.init_pid(web)
    docker.freeze()
    run("kill", "-KILL", init)
    webhook.wait_for("firing", 8080)
    (before,) = run("portleak", "scan", "-o", "json", status=1).json["leaks"]
    assert before["owner"]["name"] == "web"

    start_unit("restart")
    (after,) = run("portleak", "scan", "-o", "json", status=1).json["leaks"]
    assert (after["owner"], after["since"]) == (before["owner"], before["since"])
    docker.thaw()
    webhook.wait_for("resolved", 8080)
    assert "leaked" in run("portleak", "history", 8080).out
    warnings = run("journalctl", "-u", "portleak", "-p", "warning", "-o", "cat").out
    assert "is leaked" in warnings and "watches" not in warnings
    run("systemctl", "stop", "portleak")
    assert unit_property("Result") == "success"

    config = Path("/etc/portleak/config.toml")
    config.write_text('state_dir = "/srv/portleak"')
    assert "ReadWritePaths" in run("portleak", "run", "--check", status=2).err
    run("systemctl", "start", "portleak")
    eventually(lambda: "portleak.service is activating" in run("portleak", "doctor", status=1).out)
    config.write_text('state_dir = "/var/lib/portleak"')
    run("portleak", "run", "--check")
    assert "it runs" in sh("systemctl restart portleak; portleak doctor").out


def chart_capabilities() -> set[str]:
    manifest = Path("/job/deploy/kubernetes/portleak.yaml").read_text()
    return set(re.findall(r"add: \[(.*)\]", manifest)[0].split(", "))


def confined(capabilities: Iterable[str]) -> list[str]:
    """The words that run a program with only these, and as little locked memory as an old runtime gives."""
    kept = "".join(f",+{name.lower()}" for name in capabilities)
    return ["prlimit", "--memlock=65536", "setpriv", "--no-new-privs", f"--bounding-set=-all{kept}"]


def sources_down_with(capabilities: set[str], webhook: Receiver, *flags: str) -> set[str]:
    agent = Agent(*flags, launcher=confined(capabilities), webhook=webhook)
    down = agent.metrics().sources_down()
    agent.stop()
    return down


@case(BARE, wide=OTHER_KERNELS)
def chart_capabilities_suffice() -> None:
    """With them no source is down, and another user's leak is found. Ending it takes the chart's KILL."""
    use_both_iptables()
    capabilities = chart_capabilities()
    agent = Agent(launcher=confined(capabilities))
    assert agent.metrics().sources_down() == sources_down_for_root()
    container = leak(agent, 8080, become_nobody, lambda: net.listener(8080))
    assert [holder["pid"] for holder in agent.only_leak()["claims"][0]["holders"]] == [container.server.pid]

    reclaim = agent.argv("reclaim", 8080, "--yes")
    run(*confined(capabilities), *reclaim, status=1)
    assert net.holders(8080)
    run(*confined(capabilities | {"KILL"}), *reclaim)
    assert not net.holders(8080)


def sources_down_for_root() -> set[str]:
    """What this kernel lacks, whatever the capabilities."""
    return {spot["source"] for spot in Cli().json("scan", status=None)["blind_spots"]}


@case(wide=(BARE, *OTHER_KERNELS))
def chart_capabilities_are_needed() -> None:
    """Without any one of them, some source goes down. docs/kubernetes.md has the resulting table."""
    use_both_iptables()
    Process(become_nobody, lambda: net.listener(8080))
    capabilities = chart_capabilities()
    webhook = Receiver()
    always = sources_down_with(capabilities, webhook)
    lost = {name: sources_down_with(capabilities - {name}, webhook) - always for name in sorted(capabilities)}
    # With the iterator, the census never opens /proc/PID/fd.
    by_proc = (webhook, "--disable-hooks", "iterator")
    without = sources_down_with(capabilities - {"DAC_READ_SEARCH"}, *by_proc)
    lost["DAC_READ_SEARCH"] |= without - sources_down_with(capabilities, *by_proc)
    for name, sources in lost.items():
        note(f"without {name}: {sorted(sources)}")
    spare = {name for name, sources in lost.items() if not sources}
    # Since Linux 5.11, BPF maps are charged to the cgroup and no longer count as locked memory.
    assert spare == (set() if os.uname().release.startswith("5.10.") else {"SYS_RESOURCE"})
