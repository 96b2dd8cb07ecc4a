"""Real Nomad. An allocation's namespace and rules come before its tasks, and outlast each of them."""

import signal
from pathlib import Path

from rig.agent import Cli
from rig.catalog import Guest, case
from rig.judge import engine_agent
from rig.living import is_healthy, is_left_alone, states
from rig.nomad import Allocation, Nomad
from rig.system import eventually, run, send_signal

NOMAD = Guest(extra="nomad")


def helpers(command: str) -> list[int]:
    return [int(pid) for pid in run("pgrep", "-f", f"^[^ ]*nomad {command}", status=None).out.split()]


@case(wide=[NOMAD], seconds=600)
def ok_nomad_before_its_task() -> None:
    """A prestart task waits for its template, in a namespace that does not even forward."""
    Nomad(forwarding=False)
    agent, web = engine_agent(), Allocation("web", 8300, held=True)
    eventually(lambda: web.last_event("prepare") == "Template", 120)
    assert run("ip", "netns", "exec", web.id, "sysctl", "-n", "net.ipv4.ip_forward").out.strip() == "0"
    is_left_alone(agent, 8300, web.is_an_empty_network)

    web.release()
    eventually(web.serves, 120)
    is_healthy(agent, 8300, web.serves)


@case(wide=[NOMAD], seconds=600)
def ok_nomad_between_restarts() -> None:
    """The agent sees the task die, but the network is the allocation's, and Nomad will use it again."""
    Nomad(forwarding=False)
    agent, web = engine_agent(), Allocation("web", 8301)
    eventually(web.serves, 120)
    eventually(lambda: states(agent, 8301) == {"healthy"})
    web.kill_task()
    eventually(lambda: web.last_event("serve") == "Restarting")
    is_left_alone(agent, 8301, web.is_an_empty_network)


@case(wide=[NOMAD], seconds=600)
def ok_nomad_slow_launch() -> None:
    """The executor has no child yet, since it waits for the task's log to be opened."""
    Nomad(forwarding=False)
    agent = engine_agent()
    web = Allocation("web", 8304, held=True)
    eventually(lambda: web.last_event("prepare") == "Template", 120)
    loggers = helpers("logmon")
    send_signal(signal.SIGSTOP, *loggers)
    web.release()
    (executor,) = eventually(lambda: helpers("executor"), 120)
    is_left_alone(agent, 8304, lambda: web.is_an_empty_network() and Path(f"/proc/{executor}").exists())
    send_signal(signal.SIGCONT, *loggers)
    eventually(web.serves, 120)


@case(wide=[NOMAD], seconds=600)
def ok_nomad_slow_collection() -> None:
    """The executor has no child any more. Its client has been restarted, and so is not its parent."""
    Nomad(forwarding=False)
    web = Allocation("web", 8305)
    eventually(web.serves, 120)
    eventually(lambda: web.last_event("serve") == "Started")
    (executor,) = helpers("executor")
    run("systemctl", "try-restart", "nomad-*.service")
    eventually(lambda: f"pid={executor}," in run("ss", "-xp", "state", "established").out, 120)
    agent = engine_agent()
    eventually(lambda: states(agent, 8305) == {"healthy"})
    send_signal(signal.SIGSTOP, executor)
    web.kill_task()
    is_left_alone(agent, 8305, web.is_an_empty_network)
    send_signal(signal.SIGCONT, executor)
    eventually(lambda: web.last_event("serve") == "Restarting")


def leak_after_the_client_stopped(port: int, keep_namespace: bool) -> None:
    # The namespace inherits forwarding, which must not make it pass for a router.
    nomad = Nomad(forwarding=True)
    agent, web = engine_agent(), Allocation("web", port)
    eventually(web.serves, 120)
    eventually(lambda: states(agent, port) == {"healthy"})
    nomad.stop()
    assert web.serves() and agent.finds_nothing()
    web.kill_task()
    if not keep_namespace:
        run("ip", "netns", "delete", web.id)

    eventually(lambda: agent.webhook.history() == [("firing", port)] * 2)
    for cli in (agent, Cli()):
        found = sorted((leak["kind"], leak["port"], leak["protocol"]) for leak in cli.leaks())
        assert found == [("stale_forward", port, "tcp"), ("stale_forward", port, "udp")]
        assert web.id in cli.text("why", port, status=1).out
    for protocol, rules_left in (("tcp", 1), ("udp", 0)):
        assert agent.json("reclaim", f"{port}/{protocol}", "--yes")["outcome"] == "done"
        assert len(web.rules()) == rules_left
    eventually(lambda: agent.webhook.history() == [("firing", port)] * 2 + [("resolved", port)] * 2)
    assert agent.finds_nothing()


@case(wide=[NOMAD], seconds=600)
def nomad_client_stopped() -> None:
    """The task dies with no client to restart it or to tear its network down."""
    leak_after_the_client_stopped(8302, keep_namespace=True)


@case(wide=[NOMAD], seconds=600)
def nomad_namespace_deleted() -> None:
    """The same, and somebody has tidied /run/netns but not the rules."""
    leak_after_the_client_stopped(8303, keep_namespace=False)
