"""`portleak history`, with real sockets, a killed agent and a full disk."""

import shutil
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from rig import net
from rig.agent import HTTP_PORT, Agent, Cli
from rig.catalog import BARE, OTHER_KERNELS, case
from rig.processes import Process, rename
from rig.shaped import Shaped, leak
from rig.system import Json, defer, eventually, fill, run, scratch, small_disk


def entries(cli: Cli, event: str, *args: object) -> list[Json]:
    return [entry for entry in cli.json("history", *args)["entries"] if entry["event"] == event]


def holders(cli: Cli, *args: object) -> list[str]:
    return [entry["process"]["comm"] for entry in entries(cli, "held", *args)]


def serve(name: str, port: int) -> Process:
    return Process(partial(rename, name.encode()), partial(net.listener, port))


@case(BARE, wide=OTHER_KERNELS)
def four_holders_and_who_failed_outlast_a_killed_agent() -> None:
    agent = Agent()
    serve("first", 8080).kill()
    serve("second", 8080).kill()
    container = Shaped()
    container.start(partial(rename, b"third"), partial(net.listener, 8080))
    time.sleep(1)  # so that the next second is this holder's alone
    then = datetime.now(UTC).strftime("%H:%M:%S")
    assert net.is_taken(8080) and net.is_taken(8080)
    time.sleep(1)
    container.remove()
    serve("fourth", 8080)

    assert holders(agent, 8080) == ["first", "second", "third", "fourth"]
    assert holders(agent, 8080, "--at", then) == holders(agent, container.id[:12]) == ["third"]
    assert "python3" in agent.log and "failed to bind 0.0.0.0:8080/tcp: EADDRINUSE" in agent.log
    assert agent.metric("portleak_failed_binds_total", port=8080) == 2

    agent.crash()
    cold = ("--history-dir", agent.history_dir)
    assert [entry["count"] for entry in entries(Cli(), "failed_bind", 8080, *cold)] == [2]
    agent.start()
    assert holders(agent, 8080) == ["first", "second", "third", "fourth"]
    assert entries(agent, "held", 8080)[-1]["until"] is None and len(entries(agent, "gap")) == 1
    story = agent.text("history", "8000-8099", "--since", "1h").out
    assert all(word in story for word in ("second", "refused", "gap", "to now"))

    leaky = leak(agent, 8081)
    agent.text("reclaim", 8081, "--yes")
    (leaked,), (deed,) = entries(agent, "leak", 8081), entries(agent, "reclaim", leaky.id)
    assert leaked["until"] and leaked["owner"]["id"] == leaky.id and "ended server" in deed["detail"]


@case(BARE)
def a_storm_is_summed_up_and_hides_no_other_port() -> None:
    agent = Agent("--interval", "1h")
    for _ in range(2000):
        net.listener(8080).close()
    serve("quiet", 8081).kill()
    assert holders(agent, 8081) == ["quiet"]
    recorded, summed = entries(agent, "held", 8080), entries(agent, "storm")
    assert 0 < len(recorded) < 50 and 2 * len(recorded) + sum(storm["count"] for storm in summed) == 4000
    assert all(entry["until"] for entry in recorded)


@case(BARE)
def a_full_disk_loses_nothing() -> None:
    disk = scratch() / "disk"
    small_disk(disk, "256k")
    agent = Agent("--history-dir", disk)
    serve("before", 8080).kill()
    assert holders(agent, 8080) == ["before"]
    filler = fill(disk)
    for port in range(8100, 8140):
        net.listener(port).close()
    serve("meanwhile", 8080).kill()
    eventually(lambda: agent.json("history") and agent.metric("portleak_history_written") == 0)
    assert "No space left" in agent.text("doctor", status=1).out
    assert holders(agent, 8080) == ["before"]

    filler.unlink()
    eventually(lambda: holders(agent, 8080) == ["before", "meanwhile"])
    assert not agent.json("history")["unreadable"]
    agent.stop()


@case(BARE)
def the_agent_runs_without_a_history() -> None:
    agent = Agent("--history-dir", "/proc/nowhere")
    leak(agent, 8080)
    assert "no history is kept" in agent.text("doctor", status=1).out
    assert "only an agent keeps one" in agent.text("history", "--history-dir", "/proc/nowhere", status=2).err


@case(BARE)
def a_history_that_is_removed_begins_anew() -> None:
    agent = Agent()
    serve("lasting", 8080)
    assert holders(agent, 8080) == ["lasting"]
    shutil.rmtree(agent.history_dir)
    serve("later", 8081).kill()
    assert holders(agent, "8080-8081") == ["lasting", "later"]
    assert entries(agent, "held", 8080)[0]["until"] is None
    assert "has been removed" in agent.log

    for file in agent.history_dir.glob("*.jsonl"):
        file.write_bytes(b"")
    agent.text("doctor")
    eventually(lambda: any(b"lasting" in file.read_bytes() for file in agent.history_dir.glob("*.jsonl")))


@case(BARE)
def the_default_directory_is_read_only_at_first() -> None:
    default = Path("/var/lib/portleak")
    defer(default.rmdir)
    small_disk(default, "1m")
    run("mount", "-o", "remount,ro", default)
    agent = Agent(env={"PORTLEAK_HISTORY_DIR": ""})
    serve("meanwhile", 8080).kill()
    assert "Read-only" in agent.text("doctor", status=1).out
    assert "portleak_history_written 0" in net.get(HTTP_PORT, "/metrics")[1]
    run("mount", "-o", "remount,rw", default)
    eventually(lambda: agent.metric("portleak_history_written") == 1)
    assert holders(agent, 8080) == ["meanwhile"]
    agent.stop()


@case(BARE)
def a_wrong_clock_costs_no_history() -> None:
    def jump(seconds: int) -> None:
        time.clock_settime(time.CLOCK_REALTIME, time.time() + seconds)

    month = 31 * 86400
    agent = Agent()
    serve("before", 8080).kill()
    assert holders(agent, 8080) == ["before"]
    agent.stop()
    jump(month)
    try:
        agent.start()
        server = serve("across", 8080)
        assert holders(agent, 8080) == ["before", "across"]
    finally:
        jump(-month)
    server.kill()
    assert holders(agent, 8080, "--since", "10m") == ["before", "across"]
    for entry in agent.json("history", 8080)["entries"]:
        assert entry["since"] <= entry["until"] <= datetime.now(UTC).strftime("%FT%TZ"), entry
