"""`portleak wait`, lists of ports, and `reclaim` in a deploy script."""

import os
import signal
import socket
from collections.abc import Callable

from rig import bridged, clients, net
from rig.agent import Agent, Cli
from rig.bridged import Bridged
from rig.catalog import BARE, SYSTEMD, case
from rig.engines import Docker, Podman, RootlessPodman, web_server
from rig.processes import Process
from rig.shaped import Leaky
from rig.system import Background, defer, eventually, run, send_signal, throughout


def returns_after(cli: Cli, change: Callable[[], object], *args: object) -> None:
    waiting = Background(*cli.argv("wait", *args))
    throughout(lambda: waiting.running, 1)
    change()
    assert waiting.process.wait(30) == 0 and "Ready" in waiting.output


@case(BARE)
def wait_sees_sockets_and_stale_rules() -> None:
    bridged.bridge()
    for cli in (Cli(), Agent()):
        cli.text("wait", "8080,8081", "9000-9010/udp", "--timeout", 0)
        holder = Process(lambda: net.bound(9005, protocol="udp"))
        cli.text("wait", "9000-9010/tcp", "--timeout", 0)
        assert "9005/udp" in cli.text("wait", 8080, "9000-9010", "--timeout", "1s", status=1).out
        assert "In use: 9005/udp" in cli.text("why", "8080,9000-9010").out
        returns_after(cli, holder.kill, 8080, "9000-9010")
        returns_after(cli, lambda: Process(lambda: net.listener(8090)), 8090, "--listening")
        run("kill", *net.holders(8090))

        gone = Bridged(2)
        bridged.docker_iptables(gone, 8082)
        gone.remove()
        assert cli.json("wait", 8082, "--timeout", 0, status=1)["claims"][0]["type"] == "forward"
        returns_after(cli, lambda: run("iptables-nft", "-t", "nat", "-F", "DOCKER"), 8082)
    run("setpriv", "--reuid=65534", *Cli().argv("wait", 8080), status=3)


def close_first(port: int, reuse: bool) -> None:
    """Leaves a connection of a server that has gone in TIME_WAIT."""
    with socket.socket() as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
        server.bind(("", port))
        server.listen()
        with socket.create_connection(("127.0.0.1", port)) as client:
            server.accept()[0].close()
            client.recv(1)


@case(BARE)
def time_wait_counts_only_where_a_server_could_not_bind() -> None:
    agent = Agent()
    close_first(8091, reuse=True)
    close_first(8092, reuse=False)
    agent.text("wait", 8091, "--timeout", 0)
    assert "can bind it now" in agent.text("why", 8091).out
    agent.text("wait", 8092, "--timeout", 0, status=1)
    story = agent.json("why", 8092)
    assert "does not help" in story["notes"][0] and not story["conflicts"]


@case(BARE)
def reclaim_in_a_deploy_script() -> None:
    agent = Agent(grace=4)
    for nothing in (["--all"], [8093, "--if-leaked"]):
        assert agent.json("reclaim", *nothing, "--yes")["outcome"] == "done"
    Process(lambda: net.listener(8094))
    container = Leaky(8093)
    agent.knows(8093, container.id)
    container.die()
    agent.text("reclaim", 8093, "--yes", status=1)
    report = agent.json("reclaim", "8093,8094", "--if-leaked", "--wait", "--yes")
    assert [port["port"] for port in report["ports"]] == [8093]
    assert not net.is_taken(8093) and net.is_taken(8094)


@case(SYSTEMD)
def a_docker_containers_day() -> None:
    """It is watched as it starts, waited for, listed and looked into, and a second one cannot start."""
    docker, agent = Docker(), Agent(grace=10, forward_grace=60)
    clients.plug_in_outside()
    watch = agent.watch("--container", "shop")
    script = f"until [ -e /go ]; do sleep 1; done; {web_server('shop')}"
    shop = docker.start("shop", script, "-p", "8095:80")
    assert watch.wait_for(event="listen", port=8095)["container"]["name"] == "shop"
    returns_after(agent, lambda: docker("exec", "shop", "touch", "/go"), 8095, "--listening")
    assert net.answer(8095) == "shop"

    (proxy, *_) = agent.json("ports", "--container", "sh*", "--protocol", "tcp", "--details")["ports"][1:]
    assert (proxy["details"]["image"], proxy["details"]["user"]) == ("busybox", "root")
    assert "-host-port 8095" in proxy["details"]["command"] and proxy["details"]["reachable_from_outside"]
    assert "docker.service" in agent.text("ports", 8095, "-o", "wide").out
    assert not agent.json("ports", 8095, "--state", "leaked")["ports"]

    assert "in use" in docker("exec", "shop", "httpd", "-p", 80, status=1).err
    assert f"why 80/tcp --in {shop.id[:12]}" in agent.json("why", 80)["notes"][0]
    for cli in (agent, Cli()):
        (claim,) = cli.json("why", 80, "--in", "shop")["claims"]
        assert (claim["holders"][0]["comm"], claim["owner"]["name"]) == ("httpd", "shop")
    assert [claim["port"] for claim in agent.json("ports", "--in", docker.init_pid(shop))["ports"]] == [80]
    agent.text("wait", 80, "--in", "shop", "--timeout", 0, status=1)
    assert agent.json("why", 8095, "--in", "shop")["verdict"] == "free"

    Process(lambda: net.listener(8096))
    docker.refuse("web2", "-p", "8096:80")
    story = agent.json("why", "web2")
    assert "could not have port 8096/tcp" in story["summary"] and "python3" in story["summary"]


def is_served(cli: Cli, port: object) -> None:
    assert "served" in cli.text("wait", port, "--listening", "--timeout", "20s").out


def is_not_served(cli: Cli, port: object, why: str) -> None:
    said = cli.text("wait", port, "--listening", "--timeout", 0, status=1).out
    assert why in " ".join(said.split()), said


def dual_stack(port: int, kind: socket.SocketKind) -> socket.socket:
    made = socket.socket(socket.AF_INET6, kind)
    made.bind(("::", port))
    if kind == socket.SOCK_STREAM:
        made.listen()
    return made


@case(BARE)
def wait_tells_the_address_families_apart() -> None:
    agent = Agent()
    Process(
        lambda: net.listener(9000),
        lambda: net.listener(9106, "::"),
        lambda: dual_stack(9107, socket.SOCK_STREAM),
    )
    is_not_served(agent, "[::]:9000", "something to listen")
    is_not_served(agent, "0.0.0.0:9106", "only IPv6")
    for port in ("0.0.0.0:9000", "[::]:9106", 9106, "0.0.0.0:9107"):
        is_served(agent, port)
    agent.text("wait", "0.0.0.0:9106", "--timeout", 0)
    assert not net.is_taken(9106)
    for port in (9106, "[::]:9106", "0.0.0.0:9107", "[::]:9000"):
        agent.text("wait", port, "--timeout", 0, status=1)


@case(BARE)
def a_full_queue_and_a_stopped_server_do_not_serve() -> None:
    agent = Agent()
    with socket.create_server(("", 9001), backlog=0) as server, socket.create_connection(("127.0.0.1", 9001)):
        is_not_served(agent, 9001, "queue is full")
        server.accept()[0].close()
        is_served(agent, 9001)
    stopped = Process(lambda: net.listener(9002))
    send_signal(signal.SIGSTOP, stopped.pid)
    is_not_served(agent, 9002, "paused")


@case(BARE)
def a_rule_serves_only_with_a_server_behind_it() -> None:
    bridged.bridge()
    agent = Agent()
    web = Bridged(2)
    bridged.docker_iptables(web, 8080)
    bridged.docker_iptables(web, 8053, protocol="udp")
    is_served(agent, 8080)
    is_served(Cli(), 8080)

    inside = ("nsenter", "--net", "--target", web.pid)
    run(*inside, "iptables-nft", "-A", "INPUT", "-j", "DROP")
    is_not_served(agent, 8080, "does not answer")
    run(*inside, "iptables-nft", "-F")

    (web.cgroup / "cgroup.freeze").write_text("1")
    eventually(lambda: "frozen 1" in (web.cgroup / "cgroup.events").read_text())
    is_not_served(agent, 8080, "paused")
    (web.cgroup / "cgroup.freeze").write_text("0")

    def enter() -> None:
        os.setns(os.pidfd_open(web.pid), os.CLONE_NEWNET)

    is_not_served(agent, "8053/udp", "no socket is bound")
    only_ipv6 = Process(enter, lambda: net.bound(80, "::", "udp"))
    is_not_served(agent, "8053/udp", "no socket is bound")
    only_ipv6.kill()
    for bind in (lambda: net.bound(80, protocol="udp"), lambda: dual_stack(80, socket.SOCK_DGRAM)):
        server = Process(enter, bind)
        is_served(agent, "8053/udp")
        server.kill()


@case(wide=[SYSTEMD])
def a_rootless_proxy_is_no_server() -> None:
    podman = RootlessPodman()
    agent = Agent()
    podman.start("shop", f"until [ -e /go ]; do sleep 1; done; {web_server('shop')}", "-p", "8097:80")
    is_not_served(agent, 8097, "nothing listens behind it")
    podman("exec", "shop", "httpd", "-p", 81)
    is_not_served(agent, 8097, "does not get through")
    podman("exec", "shop", "touch", "/go")
    is_served(agent, 8097)


@case(wide=[SYSTEMD])
def a_socket_that_reserves_a_port_is_no_server() -> None:
    """conmon listens on the port, and never accepts. Once the rule has gone, the port is broken too."""
    podman = Podman()
    agent = Agent(forward_grace=15)
    web = podman.publish("web", 8098)
    agent.knows(8098, web.id, "web")
    is_served(agent, 8098)
    podman("pause", "web")
    is_not_served(agent, 8098, "paused")
    podman("unpause", "web")
    assert "broken" not in agent.text("ports", 8098).out

    run("nft", "flush", "chain", "inet", "netavark", "NETAVARK-HOSTPORT-DNAT")
    defer(podman, "network", "reload", "web")
    is_not_served(agent, 8098, "8098/tcp")
    eventually(lambda: agent.json("scan", status=None)["broken"])
    for flags in ((), ("-o", "wide")):
        assert agent.text("ports", 8098, *flags).out.splitlines()[1].split()[3] == "broken"
    assert {claim["state"] for claim in agent.claims(8098)} == {"healthy"}


def delete_dockers_rule(port: int) -> None:
    (rule,) = [rule for rule in net.nat_rules("DOCKER") if str(port) in rule]
    run("iptables", "-t", "nat", "-D", *rule.split()[1:])


@case(wide=[SYSTEMD])
def dockers_proxy_serves_only_while_it_and_its_container_run() -> None:
    docker = Docker()
    agent = Agent()
    docker.publish("web", 8099)
    is_served(agent, "[::]:8099")
    docker("pause", "web")
    is_not_served(agent, 8099, "paused")
    docker("unpause", "web")

    delete_dockers_rule(8099)
    is_served(agent, "0.0.0.0:8099")
    proxies = net.held_by(8099, "docker-proxy")
    send_signal(signal.SIGSTOP, *proxies)
    defer(send_signal, signal.SIGCONT, *proxies)
    is_not_served(agent, 8099, "does not get through")


@case(wide=[SYSTEMD])
def without_a_proxy_dockers_port_is_broken_with_its_rule_gone() -> None:
    docker = Docker({"userland-proxy": False})
    agent = Agent(forward_grace=15)
    docker.publish("web", 8100)
    is_served(agent, 8100)
    delete_dockers_rule(8100)
    is_not_served(agent, 8100, "does not get through")
    eventually(lambda: agent.json("scan", status=None)["broken"])
    for cli in (agent, Cli()):
        assert cli.text("ports", 8100).out.splitlines()[1].split()[3] == "broken"
