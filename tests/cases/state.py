"""The state directory: crashes, damaged files, a full disk, a second agent, and a clock that jumps."""

import json
import random
import re
import signal
import time
from collections import Counter
from datetime import datetime

from rig import net
from rig.agent import Agent
from rig.catalog import BARE, SYSTEMD, case
from rig.engines import Docker
from rig.judge import socket_agent
from rig.launchers import AS_USER
from rig.shaped import Leaky, leak
from rig.system import Json, defer, eventually, fill, run, send_signal, small_disk, throughout


def saved_owner_names(agent: Agent) -> set[str | None]:
    """A save in the middle of a container's start may have its name, and not yet as any claim's owner."""
    ledger = json.loads((agent.state_dir / "state.json").read_text())["ledger"]
    names = {key: saved["owner"]["name"] for key, saved in ledger["runs"]}
    return {names.get(claim["memory"]["owner"]) for claim in ledger["claims"]}


@case(wide=(SYSTEMD,))
def a_container_dies_while_the_agent_is_down() -> None:
    """Docker cannot be asked afterwards, so the name has to come from the state file."""
    docker, agent = Docker(), socket_agent()
    web = docker.publish("web", 8600)
    agent.knows(8600, web.id, "web")
    eventually(lambda: saved_owner_names(agent) == {"web"})
    agent.crash()
    init = docker.init_pid(web)
    docker.freeze()
    send_signal(signal.SIGKILL, init)
    agent.start()
    first = agent.webhook.wait_for("firing", 8600)["leak"]
    assert (first["owner"]["id"], first["owner"]["name"]) == (web.id, "web")

    agent.stop()
    agent.start()
    again = eventually(agent.only_leak)
    assert all(again[field] == first[field] for field in ("id", "since", "owner"))
    agent.crash()
    docker.thaw()
    docker.remove(web)
    agent.start()
    eventually(lambda: agent.webhook.history() == [("firing", 8600), ("resolved", 8600)])


@case(wide=(BARE,))
def killed_at_random_moments() -> None:
    """A kill between a call's arrival and its record repeats that call. The leak itself never changes."""
    dice, agent, ports = random.Random(6), Agent(), range(8000, 8008)
    owners = {}
    for port in ports:
        container = Leaky(port)
        owners[port] = container.id
        container.die()
        time.sleep(dice.uniform(0, 2.5))
        agent.crash()
        state = agent.state_dir / "state.json"
        assert not state.exists() or json.loads(state.read_text())["version"] == 1
        agent.start(wait=port % 2 == 1)

    eventually(lambda: {port for _, port in agent.webhook.history()} == set(ports))
    final = {found["port"]: found for found in agent.leaks()}
    assert {port: found["owner"]["id"] for port, found in final.items()} == owners
    for call in agent.webhook.accepted:
        announced, current = call["leak"], final[call["leak"]["port"]]
        assert (call["status"], announced["id"], announced["since"]) == (
            "firing",
            current["id"],
            current["since"],
        )
    assert not list(agent.state_dir.glob("*set-aside*"))
    print("calls for each port:", Counter(agent.webhook.history()))

    # With nothing in flight, a kill repeats nothing.
    time.sleep(2)
    calls = len(agent.webhook.accepted)
    assert calls <= len(ports) + 1
    agent.crash()
    agent.start()
    throughout(lambda: len(agent.webhook.accepted) == calls, 3)


@case(BARE)
def a_damaged_state_file_is_set_aside() -> None:
    agent = Agent()
    leak(agent, 8000)
    agent.stop()
    file = agent.state_dir / "state.json"
    good = file.read_bytes()
    damaged = {
        "cut short": good[: len(good) // 2],
        "corrupt": random.Random(6).randbytes(4096),
        "another boot": json.dumps({**json.loads(good), "boot_id": "0" * 36}).encode(),
        "newer version": json.dumps({**json.loads(good), "version": 99}).encode(),
    }
    for damage, content in damaged.items():
        file.write_bytes(content)
        agent.start()
        assert "set-aside" in agent.log, damage
        assert eventually(agent.only_leak)["port"] == 8000
        agent.stop()
    assert {kept.read_bytes() for kept in agent.state_dir.glob("*set-aside*")} == set(damaged.values())


@case(BARE)
def a_full_disk_stops_nothing() -> None:
    agent = Agent("--interval", "1s", start=False)
    small_disk(agent.state_dir, "256k")
    filler = fill(agent.state_dir)
    agent.start()
    leak(agent, 8000)
    kept = leak(agent, 8001)
    assert agent.json("reclaim", 8000, "--yes")["outcome"] == "done"
    agent.webhook.wait_for("resolved", 8000)
    assert 1 <= agent.log.count("No space left") <= 2, "said, but not at every attempt"
    filler.unlink()
    eventually(lambda: kept.id in (agent.state_dir / "state.json").read_text())


@case(BARE)
def a_full_disk_shows_in_doctor_and_a_metric() -> None:
    """Nothing changes on the node after room is made, so the agent has to try again by itself."""

    def failing_checks() -> dict[str, Json]:
        checks = agent.json("doctor", status=None)["checks"]
        return {check["name"]: check for check in checks if not check["ok"]}

    agent = Agent("--interval", "1s", start=False)
    small_disk(agent.state_dir, "256k")
    agent.start()
    assert not failing_checks()
    filler = fill(agent.state_dir)
    container = leak(agent, 8000)
    failing = eventually(failing_checks, 20)
    assert failing.keys() == {"state"} and "No space left" in failing["state"]["detail"], failing
    assert str(agent.state_dir) in failing["state"]["detail"] + failing["state"]["fix"], failing
    agent.text("doctor", status=1)
    assert agent.metric("portleak_state_saved") == 0
    scan = agent.json("scan", status=1)
    assert not scan["blind_spots"] and not scan["blind"]

    filler.unlink()
    eventually(lambda: agent.metric("portleak_state_saved") == 1)
    assert container.id in (agent.state_dir / "state.json").read_text()
    assert not failing_checks()


@case(BARE)
def one_agent_and_only_root() -> None:
    agent = Agent()
    second = run(*agent.argv("run", "--listen", "127.0.0.1:19643"), status=2)
    assert str(agent.state_dir) in second.err and "--state-dir" in second.err
    agent.watch()  # the first one still has its socket

    agent.state_dir.chmod(0o755)
    control = f"UNIX-CONNECT:{agent.state_dir}/control.sock"
    assert "Permission denied" in run(*AS_USER, "socat", "-", control, status=1).err
    assert "root" in run(*AS_USER, *agent.argv("watch"), status=2).err


def jump(seconds: int) -> None:
    time.clock_settime(time.CLOCK_REALTIME, time.time() + seconds)


@case(BARE)
def the_wall_clock_jumps() -> None:
    day, agent, container = 86400, Agent("--interval", "1s", grace=8, forward_grace=8), Leaky(8000)
    agent.knows(8000, container.id)
    container.die()
    died = time.monotonic()
    jump(day)
    assert net.holders(8000)
    agent.claims(8000)
    jump(-2 * day)
    announced = agent.webhook.wait_for("firing", 8000, seconds=40)["leak"]
    assert agent.webhook.arrivals[0] - died >= agent.grace - 1, "the grace was cut short"
    jump(day)
    assert agent.only_leak()["id"] == announced["id"]
    agent.text("why", 8000, status=1)
    container.server.kill()
    agent.webhook.wait_for("resolved", 8000)


def seconds_in(pattern: str, text: str) -> int:
    """The age, such as "3h 0m", that stands where `pattern` has AGE."""
    found = re.search(pattern.replace("AGE", r"(\d+[dhms](?: \d+[dhms])?)"), text, re.MULTILINE)
    assert found, text
    return sum(
        int(part[:-1]) * {"d": 86400, "h": 3600, "m": 60, "s": 1}[part[-1]] for part in found[1].split()
    )


@case(BARE)
def ages_stay_right_when_the_clock_steps() -> None:
    """Times of day move with the clock, so that "now minus since" is still the age."""
    step, agent, began = 3 * 3600, Agent(), time.monotonic()
    leak(agent, 8000)
    announced, first = time.monotonic(), agent.only_leak()

    def is_right(offset: int) -> None:
        least = time.monotonic() - announced - 2
        listed = seconds_in(r"^8000/tcp .*?  AGE  ", agent.text("scan", status=1).out)
        died = seconds_in(r"died\s+AGE\s+ago", agent.text("why", 8000, status=1).out)
        assert least <= listed <= died <= time.monotonic() - began + 1
        found = agent.only_leak()
        expected = datetime.fromisoformat(first["since"]).timestamp() + offset
        assert found["id"] == first["id"]
        assert abs(datetime.fromisoformat(found["since"]).timestamp() - expected) <= 2, found
        assert abs(agent.metric("portleak_leak_start_timestamp_seconds", port=8000) - expected) <= 2

    jump(step)
    is_right(step)
    agent.stop()
    jump(-2 * step)
    agent.start()
    is_right(-step)
    jump(step)
    is_right(0)
    assert agent.webhook.history() == [("firing", 8000)]


@case(BARE)
def a_leak_after_a_clock_step_is_young() -> None:
    agent, container, began = Agent(), Leaky(8000), time.monotonic()
    agent.knows(8000, container.id)
    jump(3 * 3600)
    defer(jump, -3 * 3600)
    container.die()
    since = agent.webhook.wait_for("firing", 8000)["leak"]["since"]
    ages = [
        seconds_in(r"^8000/tcp .*?  AGE  ", agent.text("scan", status=1).out),
        seconds_in(r"died\s+AGE\s+ago", agent.text("why", 8000, status=1).out),
        time.time() - datetime.fromisoformat(since).timestamp(),
        time.time() - agent.metric("portleak_leak_start_timestamp_seconds", port=8000),
    ]
    assert all(-1 <= age <= time.monotonic() - began + 1 for age in ages), ages
