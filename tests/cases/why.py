"""Each answer of `portleak why`, with an agent and without."""

import os
import re
import socket

from rig import net
from rig.agent import Agent, Cli
from rig.catalog import BARE, SYSTEMD, case
from rig.engines import Docker
from rig.judge import reclaim_refuses
from rig.processes import Process, Puppet, rename
from rig.shaped import Shaped, leak
from rig.system import defer, eventually, run


def tells(cli: Cli, subject: object, verdict: str, *words: object) -> str:
    """The answer has this verdict, fits one screen and has these words."""
    status = 1 if verdict == "leaked" else 0
    assert cli.json("why", subject, status=status)["verdict"] == verdict
    story = cli.text("why", subject, status=status).out
    assert all(str(word).lower() in story.lower() for word in words), story
    assert len(story.splitlines()) <= 24
    return story


@case(BARE)
def why_a_leak_and_why_after_it() -> None:
    agent = Agent()
    container = leak(agent, 8000, name=b"worker")
    Process(lambda: rename(b"successor"), lambda: net.is_taken(8000))
    eventually(lambda: agent.only_leak()["blocking"])
    owner = container.id[:12]
    story = tells(
        agent, 8000, "leaked", owner, "died", "worker", container.server.pid, "successor", "reclaim"
    )
    assert "leaked" in story.splitlines()[0].lower(), "the verdict comes first"
    for spelling in (":8000", "8000/tcp", "0.0.0.0:8000", owner):
        assert agent.json("why", spelling, status=1)["verdict"] == "leaked"
    tells(agent, "8000/udp", "free")

    container.server.kill()
    agent.webhook.wait_for("resolved", 8000)
    tells(agent, 8000, "free", owner)
    assert len(agent.json("why", 8000)["recent_leaks"]) == 1


@case(BARE)
def why_without_a_leak() -> None:
    """On ports that no other case uses, because TIME_WAIT outlasts this one."""
    Process(lambda: rename(b"daemon"), lambda: net.listener(8310, "::"))
    Process(
        lambda: rename(b"client"),
        lambda: socket.create_connection(("::1", 8310), source_address=("::1", 8311)),
    )
    with net.listener(8312) as server, socket.create_connection(("127.0.0.1", 8312)) as client:
        server.accept()[0].close()
        client.recv(1)
    run("ip", "link", "add", "overlay0", "up", "type", "vxlan", "id", 17, "dstport", 8313)
    defer(run, "ip", "link", "del", "overlay0")
    Process(lambda: rename(b"standby"), lambda: net.bound(8314))

    for cli in (Cli(), Agent()):
        assert re.search(r"\d+ ?s\b", tells(cli, 8312, "in_use", "TIME_WAIT"))
        tells(cli, "[::]:8310", "in_use", "daemon")
        tells(cli, 8311, "in_use", "client", "source port")
        tells(cli, "8313/udp", "in_use", "kernel")
        tells(cli, 8314, "in_use", "standby", "bound")
        tells(cli, 8315, "free", "nothing")


@case(SYSTEMD)
def why_a_live_container_or_unit() -> None:
    docker, agent = Docker(), Agent(grace=10, forward_grace=20)
    shop = docker.publish("shop", 8300)
    agent.knows(8300, shop.id, "shop")
    run("systemd-run", "--unit=files", "busybox", "httpd", "-f", "-p", 8301)
    defer(run, "systemctl", "stop", "files")
    eventually(lambda: net.holders(8301))
    for cli in (agent, Cli()):
        tells(cli, 8300, "in_use", "shop", "docker-proxy")
        tells(cli, "shop", "in_use", 8300)
        tells(cli, 8301, "in_use", "files.service")
    assert "no container nobody" in agent.text("why", "nobody", status=2).err


@case(SYSTEMD)
def why_docker_refuses_a_port_that_nothing_holds() -> None:
    """Its container lives, and has lost its proxies and its rule."""
    docker = Docker()
    docker.start("ghost", "sleep 1d", "-p", "8302:80")
    run("kill", "-KILL", *net.held_by(8302, "docker-proxy"))
    saved = run("iptables-save", "-t", "nat").out
    run("iptables-restore", stdin="".join(line for line in saved.splitlines(True) if "8302" not in line))
    refused = docker("run", "--rm", "-p", "8302:80", "busybox", "true", status=125)
    assert "port is already allocated" in refused.err
    assert not net.is_taken(8302)
    tells(Cli(), 8302, "in_use", "ghost", "lost_forward")


@case(BARE)
def names_a_tunnel_and_the_container_that_made_it() -> None:
    agent, plugin = Agent(), Shaped()
    plugin.start()
    device = "ip link add flannel.1 up type vxlan id 1 dstport 8472"
    run("sh", "-c", f"echo 0 > {plugin.cgroup}/cgroup.procs && exec {device}")
    defer(run, "ip", "link", "del", "flannel.1")
    eventually(lambda: agent.claims(8472))
    plugin.remove()
    for cli in (agent, Cli()):
        tells(cli, "8472/udp", "in_use", "VXLAN", "flannel.1", plugin.id[:12])
        assert {claim["state"] for claim in cli.claims(8472)} == {"healthy"}


@case(SYSTEMD)
def tells_of_a_child_that_outlived_its_program() -> None:
    """The program ran under a service that goes on, and that service is not to be stopped for it."""
    program = (
        "import os, signal, socket; port = socket.create_server(('', 8316)); os.fork() or signal.pause()"
    )
    run("systemd-run", "--unit=jobs", "sh", "-c", f'python3 -c "{program}"; exec sleep 1000')
    defer(run, "systemctl", "stop", "jobs")
    eventually(
        lambda: "sleep" in run("systemctl", "status", "jobs").out.partition("Main PID")[2].split("\n")[0]
    )
    (child,) = net.holders(8316)
    for cli in (Cli(), Agent()):
        story = " ".join(tells(cli, 8316, "in_use").split())
        assert "a program that has exited" in story and f"kill {child}" in story
        assert reclaim_refuses(cli, 8316)["commands"] == [f"kill {child}"]
        assert "systemctl stop" not in story


def dual_stack(port: int) -> socket.socket:
    return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)


@case(BARE)
def gives_the_next_step_where_there_is_no_leak() -> None:
    agent = Agent()

    def note(subject: object) -> str:
        return " ".join(agent.json("why", subject)["notes"])

    Process(
        lambda: net.listener(8320, "127.0.0.1"),
        lambda: net.listener(8321),
        lambda: dual_stack(8322),
        lambda: net.listener(8323, "::"),
    )
    assert "only on 127.0.0.1, which other hosts cannot reach" in note(8320)
    assert agent.json("why", "127.0.0.2:8320")["verdict"] == "free" and "only on 127.0.0.1" in note(
        "127.0.0.2:8320"
    )
    assert "includes 127.0.0.1" in note("127.0.0.1:8321")
    assert "takes IPv4 too" in note("0.0.0.0:8322") and "only IPv6" in note(8323)

    assert "denied" in run("setpriv", "--reuid=65534", "busybox", "httpd", "-p", 80, status=1).err
    assert "was not allowed to bind 80/tcp" in note(80) and "CAP_NET_BIND_SERVICE" in note(80)

    with net.listener(8324) as server:
        client = socket.create_connection(("127.0.0.1", 8324))
        accepted = server.accept()[0]
    with client, accepted:
        assert "source port" not in tells(agent, 8324, "in_use", "outlived")


@case(BARE)
def a_socket_of_one_family_leaves_the_other_free() -> None:
    cli = Cli()
    with net.listener(9000), net.listener(9106, "::"):
        story = cli.json("why", "[2001:db8::1]:9000")
        assert story["verdict"] == "free" and "does not include 2001:db8::1" in story["notes"][0]
        assert cli.json("why", "0.0.0.0:9106")["verdict"] == "free"
        assert cli.json("why", "[::1]:9106")["verdict"] == "in_use"


def send_away_and_close(listener: int, channel: int) -> None:
    socket.send_fds(socket.socket(fileno=os.dup(channel)), [b"."], [listener])
    os.close(listener)


@case(BARE)
def a_process_that_has_closed_its_descriptor_is_no_holder() -> None:
    agent, (here, there) = Agent("--interval", "1h"), socket.socketpair()
    with here, there:
        with net.listener(9001) as listener:
            number = listener.fileno()
            sender = Puppet(keep=[number, there.fileno()])
        assert [holder["pid"] for holder in agent.claims(9001)[0]["holders"]] == [sender.pid]
        sender.do(send_away_and_close, number, there.fileno())
        assert agent.claims(9001)[0]["holders"] == []
