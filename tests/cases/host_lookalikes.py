"""Ports and rules that never were a container's."""

import os
import socket
from pathlib import Path

from rig import net
from rig.agent import Agent
from rig.catalog import BARE, SYSTEMD, case
from rig.engines import Docker
from rig.judge import is_no_leak
from rig.shaped import Shaped
from rig.system import defer, eventually, run

FOREIGN_RULES = """\
*nat
-N KUBE-SERVICES
-N KUBE-NODEPORTS
-N KUBE-EXT-SHOP
-N KUBE-SVC-SHOP
-N KUBE-SEP-SHOP
-A PREROUTING -p tcp --dport 8208 -j DNAT --to-destination 10.88.0.200:80
-A PREROUTING -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A KUBE-SERVICES -d 10.96.0.20 -p tcp --dport 80 -j KUBE-SVC-SHOP
-A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS
-A KUBE-NODEPORTS -p tcp -m comment --comment default/shop -m tcp --dport 30208 -j KUBE-EXT-SHOP
-A KUBE-EXT-SHOP -j KUBE-SVC-SHOP
-A KUBE-SVC-SHOP -j KUBE-SEP-SHOP
-A KUBE-SEP-SHOP -p tcp -m comment --comment default/shop -j DNAT --to-destination 10.22.0.200:80
COMMIT
"""


@case(BARE)
def ok_foreign_nat() -> None:
    """An administrator's forward and a node port both lead nowhere. Neither is a published port."""
    agent = Agent("--interval", "1s")
    run("iptables-restore", stdin=FOREIGN_RULES)
    defer(run, "nft", "flush", "ruleset")
    rules = net.nat_rules()
    assert sum("-j DNAT" in rule for rule in rules) == 2
    is_no_leak(agent, 8208, lambda: net.nat_rules() == rules)
    assert "nat" not in agent.metrics().sources_down()
    assert [claim["foreign"] for port in (8208, 30208) for claim in agent.claims(port)] == [True, True]


@case(BARE)
def ok_host_socket_lent_to_a_container() -> None:
    """The host made the socket and keeps it. That a container served on it and died changes nothing."""
    agent, container = Agent(), Shaped()
    with net.listener(8000) as listener:
        container.start(keep=[listener.fileno()])
        assert eventually(lambda: len(agent.claims(8000)[0]["holders"]) == 2)
        container.remove()
        is_no_leak(agent, 8000, lambda: net.holders(8000).keys() == {os.getpid()})


@case(BARE)
def ok_exec_ends() -> None:
    """The process that bound the port exits while its container lives on."""
    agent, container = Agent(), Shaped()
    container.start()
    here, there = socket.socketpair()

    def bind_and_pass_on() -> None:
        with net.listener(8000) as made:
            socket.send_fds(there, [b"."], [made.fileno()])

    with here, there:
        binder = container.start(bind_and_pass_on, keep=[there.fileno()])
        receiver = container.start(lambda: socket.recv_fds(here, 1, 1), keep=[here.fileno()])
    agent.knows(8000, container.id)
    binder.kill()
    is_no_leak(agent, 8000, lambda: net.holders(8000).keys() == {receiver.pid})


@case(SYSTEMD)
def ok_socket_activation() -> None:
    """systemd holds a port for a service that runs a container for each request."""
    Docker()
    agent, units = Agent(grace=2, forward_grace=2), Path("/run/systemd/system")
    (units / "hello.socket").write_text("[Socket]\nListenStream=8130\nAccept=yes\n")
    (units / "hello@.service").write_text(
        "[Service]\nStandardInput=socket\nExecStart=docker run --rm --network none busybox echo hello\n"
    )
    run("systemctl", "start", "hello.socket")
    defer(run, "systemctl", "stop", "hello.socket")
    with socket.create_connection(("127.0.0.1", 8130)) as client, client.makefile() as reply:
        assert reply.read() == "hello\n"
    is_no_leak(agent, 8130, lambda: net.holders(8130) == {1: "systemd"})
    why = agent.json("why", 8130)
    assert why["verdict"] == "in_use"
    assert "hello.socket" in why["summary"]
