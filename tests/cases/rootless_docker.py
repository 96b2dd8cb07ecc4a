"""Rootless Docker, where one rootlesskit process holds the ports of all of a user's containers."""

import signal

from rig import net
from rig.catalog import SYSTEMD, case
from rig.engines import RootlessDocker, user_runtime_dir
from rig.judge import reclaim_refuses, socket_agent
from rig.system import defer, eventually, send_signal


@case(wide=[SYSTEMD], seconds=600)
def rootless_docker_stalled() -> None:
    docker, agent = RootlessDocker(), socket_agent()
    wiki = docker.publish("wiki", 8220)
    docker.publish("neighbour", 8221)
    agent.knows(8220, wiki.id, "wiki")
    assert net.held_by(8220, "rootlesskit") == net.held_by(8221, "rootlesskit") != []
    agent.stays_quiet(seconds=5)

    init, daemon = docker.init_pid(wiki), int((user_runtime_dir() / "docker.pid").read_text())
    defer(send_signal, signal.SIGCONT, daemon)
    send_signal(signal.SIGSTOP, daemon)
    send_signal(signal.SIGKILL, init)
    leak = agent.webhook.wait_for("firing", 8220)["leak"]
    assert (leak["kind"], leak["owner"]["name"]) == ("orphaned_proxy", "wiki")
    reclaim_refuses(agent, 8220)
    assert net.answer(8221) == "neighbour"

    send_signal(signal.SIGCONT, daemon)
    eventually(lambda: agent.webhook.history() == [("firing", 8220), ("resolved", 8220)])
