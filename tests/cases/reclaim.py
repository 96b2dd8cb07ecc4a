"""What `reclaim` ends, and what it never touches. Each kind of leak is also reclaimed in its own case."""

import ctypes
import os
import signal
import threading
from functools import partial
from pathlib import Path

from rig import net
from rig.agent import Agent, Cli
from rig.catalog import BARE, SYSTEMD, case, elsewhere
from rig.engines import Docker
from rig.judge import reclaim_refuses, socket_agent
from rig.processes import Process, reuse_pid
from rig.shaped import Leaky, Shaped, leak
from rig.system import eventually, has_exited, run, send_signal

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207


@case(wide=(SYSTEMD,))
def republish_while_a_neighbour_answers() -> None:
    docker, agent = Docker({"live-restore": True}), socket_agent()
    old = docker.publish("old", 8400)
    agent.knows(8400, old.id, "old")
    send_signal(signal.SIGSTOP, *net.held_by(8400, "docker-proxy"))
    docker.crash_with(old)
    docker.remove(old)
    docker.publish("neighbour", 8401)
    agent.webhook.wait_for("firing", 8400)
    assert "already in use" in docker("run", "--rm", "-p", "8400:80", "busybox", "true", status=125).err
    eventually(lambda: agent.only_leak()["blocking"])

    answers: list[str | None] = []
    finished = threading.Event()

    def keep_asking() -> None:
        while not finished.wait(0.2):
            answers.extend(net.answer(8401, host) for host in ("127.0.0.1", "172.17.0.1"))

    asking = threading.Thread(target=keep_asking, daemon=True)
    asking.start()
    eventually(lambda: answers)
    assert "free" in agent.text("reclaim", 8400, "--yes").out
    docker.publish("new", 8400)
    finished.set()
    asking.join()
    assert set(answers) == {"neighbour"}
    eventually(lambda: agent.webhook.history() == [("firing", 8400), ("resolved", 8400)])


@case(BARE, wide=elsewhere(BARE))
def reclaim_goes_from_term_to_kill() -> None:
    """One server ends when asked, one ignores that, and one is stopped."""
    agent = Agent()
    polite, stopped = leak(agent, 8000), leak(agent, 8001)
    deaf = leak(
        agent, 8002, lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN), lambda: net.listener(8002)
    )
    send_signal(signal.SIGSTOP, stopped.server.pid)
    plan = agent.text("reclaim", 8000).out
    assert str(polite.server.pid) in plan and "--yes" in plan
    assert not has_exited(polite.server.pid)

    either = {signal.SIGTERM, signal.SIGKILL}
    for container, signals in ((polite, {signal.SIGTERM}), (stopped, either), (deaf, {signal.SIGKILL})):
        assert agent.json("reclaim", container.port, "--yes")["outcome"] == "done"
        assert not net.is_taken(container.port)
        ending = os.waitid(os.P_PID, container.server.pid, os.WEXITED | os.WNOWAIT)
        assert ending and ending.si_status in signals
        assert str(container.server.pid) in (agent.state_dir / "reclaim.log").read_text()


@case(BARE)
def reclaim_by_owner_with_no_agent() -> None:
    dead, other = Shaped(), Leaky(8002)
    dead.start()
    servers = [dead.start(lambda: net.listener(8000)), dead.start(lambda: net.bound(8001, protocol="udp"))]
    for server in servers:
        dead.let_escape(server)
    dead.remove()
    other.die()
    report = Cli().json("reclaim", "--owner", dead.id[:12], "--yes")
    assert [(port["protocol"], port["port"]) for port in report["ports"]] == [("tcp", 8000), ("udp", 8001)]
    assert all(has_exited(server.pid) for server in servers)
    assert not has_exited(other.server.pid)


@case(BARE)
def reclaim_refuses_what_is_no_leak() -> None:
    agent, live = Agent(), Shaped()
    host_server, live_server = Process(lambda: net.listener(8000)), live.start(lambda: net.listener(8001))
    reclaim_refuses(agent, 8000)
    assert live.id[:12] in str(reclaim_refuses(agent, 8001))
    reclaim_refuses(agent, 8002)
    agent.text("reclaim", "--owner", live.id[:12], "--yes", status=1)
    assert not has_exited(host_server.pid) and not has_exited(live_server.pid)


@case(BARE)
def reclaim_judges_again_before_it_acts() -> None:
    """The agent's verdict is out of date: the holder is gone, and a new server has its pid and its port."""
    agent = Agent("--interval", "1h", "--disable-hooks", "all")
    container = Leaky(8000)
    agent.knows(8000, container.id)
    container.die()
    eventually(agent.leaks)
    container.server.kill()
    reuse_pid(container.server.pid)
    innocent = Process(lambda: net.listener(8000))
    assert innocent.pid == container.server.pid
    reclaim_refuses(agent, 8000)
    assert not has_exited(innocent.pid)


@case(BARE)
def only_the_flag_says_yes() -> None:
    agent = Agent()
    server = leak(agent, 8000).server
    run(*agent.argv("reclaim", 8000), env={"PORTLEAK_YES": "true"})
    run(*agent.argv("reclaim", 8000, "--yes"), env={"PORTLEAK_RECLAIM": "disabled"}, status=1)
    assert not has_exited(server.pid)


@case(BARE)
def reclaim_keeps_to_the_address_that_it_is_given() -> None:
    agent, healthy = Agent(), Process(lambda: net.listener(8110, "127.0.0.1"))
    dead = [Leaky(8110, partial(net.listener, 8110, f"127.0.0.{host}")) for host in (2, 3)]
    for container in dead:
        container.die()
    eventually(lambda: len(agent.only_leak()["claims"]) == 2)
    assert agent.json("reclaim", "127.0.0.1:8110", "--yes", status=1)["outcome"] == "refused"
    assert agent.json("reclaim", "127.0.0.2:8110", "--yes")["outcome"] == "done"
    assert net.holders(8110).keys() == {healthy.pid, dead[1].server.pid}


@case(BARE)
def a_survivor_that_also_serves_a_healthy_port_is_left_alone() -> None:
    agent = Agent("--ignore-port", 8001)
    server = leak(agent, 8000, lambda: net.listener(8000), lambda: net.listener(8001)).server
    assert [claim["state"] for claim in agent.claims(8001)] == ["healthy"]
    assert "also serves 8001/tcp" in reclaim_refuses(agent, 8000)["reason"]
    remedy = agent.only_leak()["remedy"]
    assert not remedy["reclaimable"] and "kill" not in str(remedy)
    assert not has_exited(server.pid)


@case(wide=[BARE])
def a_stuck_look_gives_no_plan() -> None:
    agent = Agent()
    server = leak(agent, 8000).server
    threads = Path(f"/proc/{agent.process.pid}/task").iterdir()
    (census,) = [int(thread.name) for thread in threads if "census" in (thread / "comm").read_text()]
    ptrace = ctypes.CDLL(None).ptrace
    assert ptrace(PTRACE_SEIZE, census, None, None) == ptrace(PTRACE_INTERRUPT, census, None, None) == 0
    assert "stuck" in reclaim_refuses(agent, 8000)["reason"]
    assert not agent.only_leak()["remedy"]["reclaimable"] and not has_exited(server.pid)
    assert ptrace(PTRACE_DETACH, census, None, None) == 0
    eventually(lambda: agent.only_leak()["remedy"]["reclaimable"])
