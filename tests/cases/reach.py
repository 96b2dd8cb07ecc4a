"""The agent counts the clients that are turned away, records when a port stops being reached, and pages
for what nobody can have meant."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Iterator

from cases.paths import daemon, published
from rig import bridged, clients, net
from rig.agent import Agent
from rig.bridged import Bridged
from rig.catalog import BARE, OTHER_KERNELS, case, with_probes_elsewhere
from rig.clients import NEIGHBOUR, OUTSIDE, WAN, WAN6, Asker, Client, dial
from rig.system import Json, defer, eventually, run, sh, throughout

TURNED_AWAY = "portleak_turned_away_total"


def counted(agent: Agent) -> dict[tuple[str, str], float]:
    series = agent.metrics().series(TURNED_AWAY)
    return {(f"{labels['port']}/{labels['protocol']}", labels["reason"]): value for labels, value in series}


@contextlib.contextmanager
def steady_clients(*ports: int) -> Iterator[None]:
    is_over = threading.Event()

    def dial_on() -> None:
        while not is_over.wait(0.3):
            for port in ports:
                dial(OUTSIDE, NEIGHBOUR, "tcp", WAN, port, 0.1)

    thread = threading.Thread(target=dial_on, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def serve_inside(shop: Bridged, host_port: int, port: int, make: object) -> None:
    assert callable(make)
    shop.start(lambda: os.setns(os.pidfd_open(shop.pid), os.CLONE_NEWNET), make)
    sh(f"iptables -t nat -A DOCKER -p tcp --dport {host_port} -j DNAT --to {shop.address}:{port}")


@case(BARE, wide=(*OTHER_KERNELS, *with_probes_elsewhere(BARE)))
def each_attempt_counts_once_for_the_port_that_was_dialled() -> None:
    agent, shop = published(8561)
    bridged.docker_iptables(shop, 8562)
    bridged.docker_iptables(shop, 8562, protocol="udp")
    serve_inside(shop, 8563, 83, lambda: None)
    serve_inside(shop, 8564, 84, lambda: socket.create_server(("", 84), backlog=0))
    daemon(8565, "::")
    sh("iptables -A FORWARD -m conntrack --ctorigdstport 8562 -j DROP")
    sh("ip6tables -A OUTPUT -p tcp --sport 8565 -j DROP")
    defer(socket.create_connection((shop.address, 84)).close)
    (probe,) = [
        it["detail"] for it in agent.json("doctor", status=None)["checks"] if it["name"] == "probe_drops"
    ]

    waiting = [Client(OUTSIDE, None, "tcp", WAN, port) for port in (8562, 8562, 8562, 8563, 8563, 8564)]
    waiting += [Client(OUTSIDE, None, "tcp", WAN6, 8565), flow := Client(OUTSIDE, None, "udp", WAN, 8562)]
    waiting += [Client(OUTSIDE, None, "tcp", WAN, unclaimed) for unclaimed in range(8600, 8650)]
    flow.socket.send(b"again")
    assert Asker(agent, 8561).gets() == "served"
    expected = {
        ("8562/tcp", "netfilter_drop"): 3,
        ("8562/udp", "netfilter_drop"): 1,
        ("8563/tcp", "no_socket"): 2,
    }
    if "no reasons" in probe:
        expected = {(port, "unknown"): count for (port, _), count in expected.items()}
    else:
        expected["8565/tcp", "netfilter_drop"] = 1
    if "without fentry" not in probe:
        expected["8564/tcp", "queue_full"] = 1

    def is_as_expected() -> bool:
        print(found := counted(agent))
        return found == expected

    eventually(is_as_expected)
    # A SYN is sent again after one second and after three.
    throughout(is_as_expected, 4)
    assert "4 clients were turned away in the last 5 minutes" in agent.text("why", 8562).out
    for client in waiting:
        client.socket.close()


@case(BARE, wide=(*OTHER_KERNELS, *with_probes_elsewhere(BARE)))
def datagrams_dropped_from_a_queue_leave_the_kernel_alive() -> None:
    """Where a packet names its device, a queued datagram holds a number that is no address."""
    checks = Agent().json("doctor", status=None)["checks"]
    assert [it["ok"] for it in checks if it["name"] == "probe_drops"] == [True], checks
    for size in range(0, 8000, 40):
        with socket.socket(type=socket.SOCK_DGRAM) as server, socket.socket(type=socket.SOCK_DGRAM) as client:
            server.bind(("127.0.0.1", 0))
            client.sendto(bytes(size), server.getsockname())
            assert select.select([server], [], [], 10)[0]
    assert "BUG:" not in run("dmesg").out


def reach_events(agent: Agent, port: int) -> list[Json]:
    return [it for it in agent.json("history", port)["entries"] if it["event"] == "reach"]


@case(BARE, wide=OTHER_KERNELS)
def the_history_tells_which_program_cut_a_port_off() -> None:
    agent, shop = published(8566)
    changes = (
        (
            "nft 'table inet site { chain f { type filter hook forward priority 0; tcp dport 80 drop; }; }'",
            "filtered",
            "nft",
        ),
        ("nft delete table inet site", None, "nft"),
        ("iptables-legacy -A FORWARD -p tcp --dport 80 -j REJECT", "filtered", "iptables-legacy"),
        ("iptables-legacy -F", None, "iptables-legacy"),
        ("sysctl -qw net.ipv4.conf.wan0.forwarding=0", "no_forwarding", None),
    )
    names_legacy_programs = os.uname().release[:4] != "5.10"
    seen = len(reach_events(agent, 8566))
    for command, cause, program in changes:
        if program == "iptables-legacy" and not names_legacy_programs:
            continue
        sh(command)
        (event,) = eventually(lambda: reach_events(agent, 8566)[seen:])  # noqa: B023
        assert (event["cause"], event["program"], event["owner"]["id"]) == (cause, program, shop.id), event
        assert program is None or "80" in event["rule"]["text"]
        seen += 1
    assert "The rules were changed by nft" in " ".join(agent.text("history", 8566).out.split())
    assert not agent.json("scan")["broken"]


@case(BARE, wide=OTHER_KERNELS)
def only_lost_clients_and_an_unintended_cause_break_a_port() -> None:
    agent, shop = published(8567)
    serve_inside(shop, 8568, 88, lambda: net.listener(88, "127.0.0.1"))
    serve_inside(shop, 8569, 89, lambda: net.listener(89, "127.0.0.1"))
    serve_inside(shop, 8570, 90, lambda: None)
    sh("iptables -A FORWARD -m conntrack --ctorigdstport 8567 -j DROP")
    agent.knows(8570, shop.id)

    def broken() -> dict[int, str]:
        return {it["port"]: it["kind"] for it in agent.json("scan")["broken"]}

    with steady_clients(8567, 8568, 8570):
        assert eventually(broken) == {8568: "unreachable"}
        assert agent.metric("portleak_broken_port_info", port=8568, kind="unreachable") == 1
        story = " ".join(agent.text("why", 8568).out.split())
        assert "listens only on 127.0.0.1:88" in story and "turned away" in story, story
        assert agent.json("reclaim", 8568, "--yes", status=1)["outcome"] == "refused"
        shop.start(
            lambda: os.setns(os.pidfd_open(shop.pid), os.CLONE_NEWNET),
            lambda: net.serve(net.listener(88, shop.address), "88"),
        )
        eventually(lambda: not broken())

    with steady_clients(8568):
        run("sysctl", "-qw", "net.ipv4.ip_forward=0")
        assert eventually(broken) == {8568: "unreachable"}
    sh("\n".join(agent.json("scan")["broken"][0]["remedy"]["by_hand"]))
    eventually(lambda: not broken())
    assert not agent.webhook.accepted


@case(BARE)
def a_leak_that_turns_clients_away_is_told_again() -> None:
    agent, shop = published(8571)
    shop.remove()
    assert agent.webhook.wait_for("firing", 8571)["leak"]["turned_away"] == 0
    assert clients.dial(OUTSIDE, NEIGHBOUR, "tcp", WAN, 8571, 1) != "served"
    eventually(lambda: agent.metric("portleak_leak_turned_away", port=8571) == 1 and agent.leaks())
    update = eventually(lambda: agent.webhook.accepted[1:])[0]
    assert update["update"] == "turning_away" and "1 client was turned away" in update["text"], update
