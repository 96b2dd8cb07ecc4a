"""Processes that are alive though no engine vouches for them, and what may be done to each."""

import os
import secrets
import socket
from functools import partial

from rig import net
from rig.agent import Agent, Cli
from rig.catalog import BARE, OTHER_KERNELS, case
from rig.judge import is_no_leak, reclaim_refuses
from rig.processes import Action, Process
from rig.shaped import Shaped, isolate, move
from rig.system import defer, eventually, has_exited, run


def sends_a_listener(port: int, to: socket.socket) -> Action:
    def send() -> socket.socket:
        made = net.listener(port)
        socket.send_fds(to, [b"."], [made.fileno()])
        return made

    return send


def receiver_of(container: Shaped, port: int, *before: Action) -> Process:
    """A process outside the container, which gets a socket that the container has made."""
    here, there = socket.socketpair()
    with here, there:
        container.start(sends_a_listener(port, there), keep=[there.fileno()])
        return Process(*before, lambda: socket.recv_fds(here, 1, 1), keep=[here.fileno()])


@case(BARE, wide=OTHER_KERNELS)
def ok_unknown_engines() -> None:
    """One puts the id into its cgroup's name, one does not, and one makes no cgroup."""
    agent, named = Agent(), Shaped("system.slice/otherd-{id}.scope")
    servers = {8000: named.start(lambda: net.listener(8000))}
    servers[8001] = Shaped("other.slice/web.scope").start(lambda: net.listener(8001))
    servers[8002] = Process(lambda: isolate(secrets.token_hex(32)), lambda: net.listener(8002))
    is_no_leak(agent, 8000, lambda: all(server.pid in net.holders(port) for port, server in servers.items()))
    for port in (8001, 8002):
        reclaim_refuses(agent, port)
    agent.knows(8000, named.id)
    assert not agent.json("scan")["blind_spots"]


@case(BARE)
def an_unknown_engines_leak_is_still_found() -> None:
    agent, container = Agent(), Shaped("system.slice/otherd-{id}.scope")
    server = container.start(lambda: net.listener(8000))
    container.let_escape(server, "system.slice/containerd.service")
    container.remove()
    for cli in (agent, Cli()):
        leak = eventually(cli.only_leak)
        assert (leak["kind"], leak["owner"]["id"]) == ("surviving_process", container.id)
    assert Cli().json("reclaim", 8000, "--yes")["outcome"] == "done"
    assert has_exited(server.pid)


@case(BARE, wide=OTHER_KERNELS)
def ok_put_under_another_supervisor() -> None:
    """Each socket was made in the container, whose cgroup is gone."""
    agent, manager = Agent(), Shaped()
    manager.start()
    homes = {
        8000: "machine/qemu-1-vm.libvirt-qemu",
        8001: "system.slice/helper.service",
        8002: f"tasks/{manager.id[-1]}",  # a name that the id merely ends with
    }
    servers = {port: manager.start(partial(net.listener, port)) for port in homes}
    agent.knows(8002, manager.id)
    for port, home in homes.items():
        manager.let_escape(servers[port], home)
    manager.remove()
    is_no_leak(agent, 8000, lambda: all(server.pid in net.holders(port) for port, server in servers.items()))

    move(servers[8002], "")
    assert agent.webhook.wait_for("firing", 8002)["leak"]["kind"] == "surviving_process"
    move(servers[8002], homes[8002])
    agent.webhook.wait_for("resolved", 8002)


@case(BARE)
def a_sandboxed_receiver_is_never_signalled() -> None:
    """It has namespaces and a root of its own, and is in the root's cgroup. It was never in the container."""
    agent, container = Agent(), Shaped()
    receiver = receiver_of(container, 8000, isolate)
    agent.knows(8000, container.id)
    container.remove()
    agent.webhook.wait_for("firing", 8000)
    for cli in (agent, Cli()):
        leak = cli.only_leak()
        assert (leak["kind"], leak["owner"]["id"]) == ("inherited_socket", container.id)
        assert (leak["remedy"]["commands"], leak["remedy"]["by_hand"]) == (["portleak reclaim 8000/tcp"], [])
        assert "only received" in reclaim_refuses(cli, 8000)["reason"]
    assert not has_exited(receiver.pid)


@case(BARE)
def ok_handed_to_an_unknown_engines_container() -> None:
    agent, container = Agent(), Shaped()
    successor = receiver_of(container, 8000, lambda: isolate(secrets.token_hex(32)))
    move(successor, "other.slice/green.scope")
    agent.knows(8000, container.id)
    container.remove()
    is_no_leak(agent, 8000, lambda: net.holders(8000).keys() == {successor.pid})


@case(BARE, wide=OTHER_KERNELS)
def without_the_iterator_a_tunnel_is_told_from_a_socket_in_flight() -> None:
    """A network plugin's container makes a VXLAN device, whose socket carries that container's cgroup."""
    flags, plugin, sender = ("--disable-hooks", "iterator"), Shaped(), Shaped()
    agent = Agent(*flags)
    plugin.start()
    device = "ip link add overlay0 up type vxlan id 17 dstport 8117"
    run("sh", "-c", f"echo 0 > {plugin.cgroup}/cgroup.procs && exec {device}")
    defer(run, "ip", "link", "del", "overlay0")
    assert plugin.id in run("ss", "-Huln", "--cgroup", "sport = :8117").out
    eventually(lambda: agent.claims(8117))
    plugin.remove()
    agent.stays_quiet()
    assert {claim["state"] for claim in agent.claims(8117)} == {"healthy"}
    run(*Cli().argv("scan"), env={"PORTLEAK_DISABLE_HOOKS": "iterator"})

    here, there = socket.socketpair()
    with here, there:
        sender.start(sends_a_listener(8000, there), keep=[there.fileno()])
        agent.knows(8000, sender.id)
        sender.remove()
        assert agent.webhook.wait_for("firing", 8000)["leak"]["kind"] == "inherited_socket"
        assert agent.only_leak()["port"] == 8000


@case(BARE)
def a_users_container_costs_no_other_user_a_process() -> None:
    """A user can name a cgroup as an engine would, and move there whatever their session has started."""
    agent, servers = Agent(), {}
    fake = Shaped("user.slice/user-1000.slice/user@1000.service/libpod-{id}.scope")
    fake.start(lambda: os.setuid(1000))
    for port, uid in ((8000, 1000), (8001, 1001), (8002, 0)):
        servers[port] = fake.start(partial(os.setuid, uid), partial(net.listener, port))
    agent.knows(8002, fake.id)
    for server in servers.values():
        fake.let_escape(server)
    fake.remove()
    eventually(lambda: len(agent.leaks()) == 3)
    for port in (8001, 8002):
        assert "another user" in reclaim_refuses(agent, port)["reason"]
    assert agent.json("reclaim", 8000, "--yes")["outcome"] == "done"
    assert [has_exited(server.pid) for server in servers.values()] == [True, False, False]
