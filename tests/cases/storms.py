"""Far more events, containers and leaks than a node should ever have."""

import contextlib
import resource
import signal
import socket
from functools import partial

from rig import net
from rig.agent import Agent
from rig.catalog import BARE, case
from rig.processes import reuse_pid
from rig.shaped import Leaky, Shaped
from rig.system import eventually, run, scratch, send_signal

SERIES_CAP = 200


def many_listeners(ports: range, host: str = "0.0.0.0") -> list[socket.socket]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (100_000, 100_000))
    return [net.listener(port, host) for port in ports]


@case(BARE, wide=[BARE])
def the_ring_buffer_overflows_during_a_leak() -> None:
    """The agent is stopped while failed binds fill the ring, so it misses the container's whole life."""
    agent = Agent("--interval", "1h")
    before = agent.resident_kib()
    send_signal(signal.SIGSTOP, agent.process.pid)
    with net.listener(8001), socket.socket() as wanting:
        for _ in range(20_000):
            with contextlib.suppress(OSError):
                wanting.bind(("", 8001))
    container = Leaky(8000)
    container.die()
    send_signal(signal.SIGCONT, agent.process.pid)

    assert agent.webhook.wait_for("firing", 8000)["leak"]["owner"]["id"] == container.id
    assert agent.metric("portleak_events_lost_total", event="bind") > 0
    assert agent.webhook.history() == [("firing", 8000)]
    agent.memory_returns_to(before)


def containers_come_and_go(count: int) -> None:
    """They share 20 ports and a few pids. Every 100th leaks, and no other may be blamed."""
    agent = Agent()
    before, leaky = agent.resident_kib(), {}
    for index in range(count):
        if index % 100 == 50:
            container = leaky[9000 + index] = Leaky(9000 + index)
            container.die()
            continue
        reuse_pid(20_000 + index % 5)
        passing = Shaped()
        passing.start(partial(net.listener, 8000 + index % 20))
        passing.remove()

    eventually(lambda: len(agent.webhook.accepted) >= len(leaky))
    blamed = {found["port"]: found["owner"]["id"] for found in agent.leaks()}
    assert blamed == {port: container.id for port, container in leaky.items()}
    for container in leaky.values():
        container.server.kill()
    eventually(agent.finds_nothing)
    assert agent.metric("portleak_leaks_detected_total") == len(leaky)
    agent.memory_returns_to(before)


@case(wide=(BARE,))
def two_hundred_containers_come_and_go() -> None:
    containers_come_and_go(200)


@case(wide=[BARE], seconds=1800)
def two_thousand_containers_come_and_go() -> None:
    containers_come_and_go(2000)


@case(BARE, wide=[BARE])
def five_thousand_ports_leak_at_once() -> None:
    agent, count = Agent(), 5000
    before = agent.resident_kib()
    container = Leaky(10_000, lambda: many_listeners(range(10_000, 10_000 + count)))
    container.die()

    def announced(status: str) -> int:
        calls = [call for call in agent.webhook.accepted if call["status"] == status]
        return sum(1 + (call.get("others") or 0) for call in calls)

    eventually(lambda: announced("firing") == count, 120)
    metrics = agent.metrics()
    assert metrics.total("portleak_leaks") == metrics.total("portleak_leaks_detected_total") == count
    for name in ("portleak_leak_info", "portleak_leak_blocking", "portleak_leak_start_timestamp_seconds"):
        assert len(metrics.series(name)) == SERIES_CAP
    assert metrics.total("portleak_leaks_without_series") == count - SERIES_CAP
    assert len(agent.leaks()) == count

    container.server.kill()
    eventually(lambda: announced("resolved") == count, 120)
    assert len(agent.webhook.accepted) <= 150
    assert agent.metric("portleak_leaks") == 0
    agent.memory_returns_to(before)


@case(wide=[BARE], seconds=900)
def more_sockets_than_the_agent_holds() -> None:
    """Past its bound the agent says that it is blind, and recovers when the flood ends."""
    agent = Agent()
    Leaky(8000).die()
    agent.webhook.wait_for("firing", 8000)
    # The first flood leaves about 3 MiB behind, and a second must not do so again.
    before = agent.resident_kib()
    for _ in range(2):
        flood = Shaped()
        for host in ("127.0.0.2", "127.0.0.3", "127.0.0.4"):
            flood.start(partial(many_listeners, range(9000, 32_000), host))
        assert agent.json("scan", status=1)["blind_spots"]
        flood.remove()
        eventually(lambda: not agent.json("scan", status=1)["blind_spots"])
        assert agent.webhook.history() == [("firing", 8000)]
        agent.memory_returns_to(before, slack_kib=6 * 1024)


@case(BARE, wide=[BARE])
def the_kernel_maps_overflow_during_a_leak() -> None:
    """bpftool fills the tables of pids, which would otherwise take more processes than the guest can hold."""
    agent = Agent()
    before, batch = agent.resident_kib(), scratch() / "batch"
    maps = run("bpftool", "-j", "map", "show").json
    tables = [table for table in maps if table["type"] == "hash" and table["bytes_key"] == 4]
    assert {table["name"] for table in tables} == {"BINDERS", "WATCHED_PIDS"}
    for table in tables:
        keys = ((1 << 30 | index).to_bytes(4, "little").hex(" ") for index in range(table["max_entries"]))
        batch.write_text("".join(f"map update id {table['id']} key hex {key} value 0\n" for key in keys))
        run(
            "bpftool", "batch", "file", batch, status=None
        )  # the agent's own entries leave no room for the last

    container = Leaky(8000)
    container.die()
    assert agent.webhook.wait_for("firing", 8000)["leak"]["owner"]["id"] == container.id
    assert agent.metric("portleak_events_lost_total", event="exit") > 0
    container.server.kill()
    eventually(lambda: agent.webhook.history() == [("firing", 8000), ("resolved", 8000)])
    agent.memory_returns_to(before)
