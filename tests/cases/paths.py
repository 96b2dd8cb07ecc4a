"""`why` follows a connection to its end. A real client confirms each outcome, and each printed fix is run."""

import itertools
import os
import signal
import socket
from collections.abc import Callable

from rig import bridged, clients, net
from rig.agent import Agent, Cli
from rig.bridged import Bridged
from rig.catalog import BARE, OTHER_HOSTS, OTHER_KERNELS, SYSTEMD, case, elsewhere
from rig.clients import OTHER_NEIGHBOUR, WAN, WAN6, Asker
from rig.engines import HOST_PROGRAMS, Docker, Podman, RootlessPodman, web_server
from rig.judge import patient_agent
from rig.processes import Process
from rig.system import defer, eventually, run, send_signal, sh

UNPRIVILEGED = ("setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin")


def published(port: int, tool: str = "iptables-nft") -> tuple[Agent, Bridged]:
    """A container-shaped server behind Docker's rule, on a host that forwards."""
    bridged.bridge()
    clients.plug_in_outside()
    run("sysctl", "-qw", "net.ipv4.ip_forward=1")
    defer(run, "sysctl", "-qw", "net.ipv4.ip_forward=0")
    agent, shop = Agent(), Bridged(2)
    shop.sh(f"ip link set lo up; ip route add default via {bridged.HOST}; sysctl -qw {clients.QUIET}")
    bridged.docker_iptables(shop, port, tool)
    agent.knows(port, shop.id)
    return agent, shop


def daemon(port: int, address: str = "0.0.0.0") -> Process:
    return Process(lambda: net.serve(net.listener(port, address), "daemon"))


@case(BARE, wide=(*OTHER_KERNELS, *elsewhere(BARE)))
def each_obstacle_is_named_and_the_fix_opens_only_what_was_asked() -> None:
    agent, shop = published(8501)
    bridged.docker_iptables(shop, 8502)
    asker = Asker(agent, 8501)
    assert asker.is_("served")["reaches"]["owner"]["id"] == shop.id
    sh("""
        iptables -N DOCKER-USER; iptables -A FORWARD -j DOCKER-USER
        iptables -A DOCKER-USER -i wan0 -p tcp --dport 80 -m comment --comment $'\\e[2J$(reboot)' -j DROP
        nft 'table inet site { chain forward { type filter hook forward priority 10; policy drop; }; }'
    """)
    shop.sh("iptables -A INPUT -p tcp --dport 80 -j REJECT")
    path = asker.is_(
        "dropped", "filtered", ["rule 1 of filter DOCKER-USER", "--dport 80", "after DNAT", "inet site"]
    )
    assert [it["rule"]["chain"] for it in path["behind"]] == ["forward", "INPUT"], path
    story = agent.text("why", 8501, "--strict", status=1).out
    assert "but clients outside time out: a firewall rule" in " ".join(story.split()) and "\x1b" not in story
    assert "healthy" not in agent.text("why", 8501).out
    assert {it["port"] for it in agent.json("scan", "--strict", status=1)["unreachable"]} == {8501, 8502}
    assert not agent.json("ports", 8501, "--details")["ports"][0]["details"]["reachable_from_outside"]
    asker.is_mended(path)
    Asker(agent, 8502).is_("dropped", "filtered")
    Asker(agent, 8501, OTHER_NEIGHBOUR).is_("dropped", "filtered")


@case(BARE, wide=OTHER_KERNELS)
def routes_forwarding_and_a_full_table_stop_a_client() -> None:
    agent, _ = published(8503)
    asker = Asker(agent, 8503, "outside")
    for setting in ("ip_forward", "conf.wan0.forwarding", "conf.br77.forwarding"):
        run("sysctl", "-qw", f"net.ipv4.{setting}=0")
        if setting == "ip_forward":
            assert "forwarding is off" in agent.text("doctor", status=1).out
        asker.is_mended(asker.is_("dropped", "no_forwarding"))

    sh("ip link add dead type bridge; ip link add idle up master dead type veth; ip link set dead up")
    defer(sh, "ip link del idle; ip link del dead")
    sh("ip address add 10.77.0.9/25 dev dead")
    asker.is_mended(asker.is_("refused", "no_route", ["leads to dead, but the address is on br77"]))

    sh("ip address add 11.22.33.1/24 dev dead")
    Asker(agent, 8503, clients.STRANGER).is_("dropped", "no_route", ["the replies go to dead"])
    sh("sysctl -qw net.ipv4.conf.wan0.rp_filter=1")
    Asker(agent, 8503, clients.STRANGER).is_("dropped", "no_route", ["reverse-path filter"])
    sh("ip address del 11.22.33.1/24 dev dead")

    limit = run("sysctl", "-n", "net.netfilter.nf_conntrack_max").out.strip()
    defer(run, "sysctl", "-qw", f"net.netfilter.nf_conntrack_max={limit}")
    run("sysctl", "-qw", "net.netfilter.nf_conntrack_max=2")
    assert "nf_conntrack_max" in agent.text("doctor", status=1).out
    asker.is_mended(asker.is_("dropped", "conntrack_full"))


@case(BARE, wide=OTHER_KERNELS)
def two_equal_default_routes_stop_no_client() -> None:
    """The host's own packets take turns between them, and so do the answers to `ip route get`."""
    agent, _ = published(8519)
    daemon(8520)
    defer(sh, "ip link del wan1")
    sh("""
        ip link add wan1 up type veth peer eth1 address 02:00:00:00:52:02 netns outside
        ip -n outside -batch - <<< 'link set eth1 up
            address add 203.0.113.2/24 dev eth1'
        ip address add 203.0.113.1/24 dev wan1
        ip neighbour add 203.0.113.2 lladdr 02:00:00:00:52:02 dev wan1
        ip route append default via 203.0.113.2
        sysctl -qw net.ipv4.conf.wan1.rp_filter=1
    """)
    assert len({sh(f"ip route get {clients.STRANGER}").out for _ in range(2)}) == 2

    def after_a_turn_by(link: str, port: int, client: str) -> str:
        eventually(lambda: link in sh(f"ip route get {clients.STRANGER}").out)
        (path,) = agent.json("why", f"0.0.0.0:{port}", "--from", client)["paths"]
        assert path["steps"][0] == "wan0", path
        return str(path["outcome"])

    for port, outcomes in ((8519, {"served"}), (8520, {"served", "unknown"})):
        assert Asker(agent, port, "outside").gets(30) == "served"
        for link, client in itertools.product(("wan0", "wan1"), ("outside", clients.STRANGER)):
            assert after_a_turn_by(link, port, client) in outcomes


@case(BARE, wide=OTHER_KERNELS)
def the_last_hop_is_checked() -> None:
    agent, shop = published(8504)
    asker = Asker(agent, 8504)
    send_signal(signal.SIGSTOP, shop.pid)
    asker.is_mended(asker.is_("dropped", "paused"))

    def listens(make: object, port: int) -> Asker:
        assert callable(make)
        shop.start(lambda: os.setns(os.pidfd_open(shop.pid), os.CLONE_NEWNET), make)
        sh(f"iptables -t nat -A DOCKER -p tcp --dport {8400 + port} -j DNAT --to {shop.address}:{port}")
        return Asker(agent, 8400 + port)

    listens(lambda: net.listener(81, "127.0.0.1"), 81).is_("refused", "wrong_address", ["127.0.0.1:81"])
    listens(lambda: net.listener(82, "::"), 82).is_("refused", "wrong_address", ["[::]:82"])
    listens(lambda: net.bound(83, protocol="udp"), 83).is_("refused", "wrong_protocol", ["-p 8483:83/udp"])
    listens(lambda: None, 84).is_("refused", "wrong_port", ["-p 8484:80"])
    full = listens(lambda: socket.create_server(("", 85), backlog=0), 85)
    with socket.create_connection((shop.address, 85)):
        full.is_("dropped", "queue_full")
    shop.start(lambda: os.setns(os.pidfd_open(shop.pid), os.CLONE_NEWNET), lambda: net.listener(9090))
    assert {"protocol": "tcp", "port": 9090, "address": "0.0.0.0"} in agent.json("why", shop.id)[
        "unpublished"
    ]
    assert "127.0.0.1:81" in agent.text("wait", f"{WAN}:8481", "--listening", "--timeout", "0", status=1).out

    # Without CAP_SYS_ADMIN a failure is still found, and nothing is called served.
    for port, outcome in ((8481, "refused"), (8504, "unknown")):
        (path,) = run(*UNPRIVILEGED, *agent.argv("why", *Asker(agent, port).words(), "-o", "json")).json[
            "paths"
        ]
        assert path["outcome"] == outcome and (outcome == "refused" or "sudo" in path["reason"]), path


@case(BARE, wide=OTHER_KERNELS)
def an_address_that_a_container_answers_for_is_not_called_vacant() -> None:
    agent, shop = published(8505)

    def leading_to(number: int) -> Asker:
        sh(f"iptables -t nat -A PREROUTING -p tcp --dport {8500 + number} -j DNAT --to 10.77.0.{number}:80")
        return Asker(agent, 8500 + number)

    def is_served_out_of_sight(asker: Asker) -> None:
        eventually(lambda: asker.gets() == "served")
        assert (path := asker.path())["outcome"] == "unknown", path

    def behind(container: Bridged, number: int, plug: str) -> Asker:
        """A machine whose only link is made by `plug` in the container, as eth0 of the namespace $pid."""
        machine = Bridged(number, addressed=False)
        machine.sh("ip link del eth0")
        container.sh(f"pid={machine.pid}; {plug}")
        machine.add_addresses(machine.address)
        machine.sh(f"ip route add default via {bridged.HOST}")
        return leading_to(number)

    shop.sh("ip route add local 10.77.0.70 dev lo")
    any_ip = leading_to(70)
    is_served_out_of_sight(any_ip)
    sh(f"ip link set v{shop.pid} type bridge_slave fdb_flush")  # as after five quiet minutes
    assert any_ip.path()["outcome"] == "unknown"
    macvlan = "ip link add m0 link eth0 type macvlan; ip link set m0 netns $pid name eth0"
    is_served_out_of_sight(behind(shop, 71, macvlan))
    leading_to(72).is_("refused", "no_route", ["nothing shows that address"])

    # A bridge in a container counts before anyone has dialled.
    host = Bridged(3)
    host.sh("ip link add br0 up type bridge; ip link set eth0 master br0")
    silent = behind(host, 73, "ip link add v0 up master br0 type veth peer eth0 netns $pid")
    assert silent.path()["outcome"] == "unknown"
    is_served_out_of_sight(silent)


@case(wide=[BARE, *OTHER_KERNELS])
def each_engines_rules_are_followed() -> None:
    agent, shop = published(8540)
    writers: tuple[tuple[Callable[[Bridged, int], None], str], ...] = (
        (bridged.nerdctl, "CNI"),
        (bridged.portmap_nftables, "CNI"),
        (bridged.netavark_nftables, "Podman"),
        (bridged.crio_iptables, "CRI-O"),
        (bridged.crio_nftables, "CRI-O"),
    )
    for port, (write, _) in enumerate(writers, 8534):
        write(shop, port)
    for port, (_, writer) in enumerate(writers, 8534):
        assert Asker(agent, port).is_("served")["rule"]["writer"] == writer


@case(BARE)
def a_daemons_clients_are_taken_or_left_in_doubt() -> None:
    bridged.bridge()
    clients.plug_in_outside()
    cli = Cli()
    daemon(8505), daemon(8506, "127.0.0.1"), daemon(8507, "::")
    asker = Asker(cli, 8505)
    assert cli.json("why", 8505, "--strict")["summary"].endswith(
        "Clients outside and on this host are served."
    )
    Asker(cli, 8506).is_("refused", "wrong_address", ["only on 127.0.0.1:8506"])
    cli.text("why", 8506, "--strict")
    Asker(cli, 8507, "outside", WAN6).is_("served")

    sh("iptables -t nat -A PREROUTING -p tcp --dport 8505 -j REDIRECT --to-ports 8518")
    asker.is_("refused", "no_listener", ["REDIRECT --to-ports 8518", "gets none of these clients"])
    sh("iptables -t nat -F; iptables -A INPUT -m string --algo bm --string x -j LOG")
    sh("iptables -A INPUT -p tcp --dport 22 -m string --algo bm --string x -j DROP")
    asker.is_("served")
    for match, outcome in (("string --algo bm --string x", "unknown"), ("limit --limit 5/min", "depends")):
        sh(f"iptables -F; iptables -A INPUT -p tcp --dport 8505 -m {match} -j DROP")
        path = asker.path()
        assert path["outcome"] == outcome and f"-m {match.split()[0]} " in path["rule"]["text"], path
    sh("iptables -F")
    assert "no container or pod" in cli.text("why", 8505, "--from", "nobody", status=2).err


def dockers_paths_are_followed(docker: Docker) -> None:
    clients.plug_in_outside()
    agent = patient_agent()
    shop = docker.publish("shop", 8510, "-p", "8511:81", "-p", "127.0.0.1:8512:80")
    agent.knows(8510, shop.id, "shop")
    outside, host = Asker(agent, 8510, "outside"), Asker(agent, 8510, "host", "127.0.0.1")
    assert outside.is_("served")["reaches"]["holders"][0]["comm"] == "httpd"
    assert "docker-proxy" in host.is_("served")["steps"][0]
    # Docker 20.10.5 publishes nothing on IPv6.
    has_ipv6 = "[::]:8510" in docker("port", "shop").out
    over_ipv6 = ("served", None) if has_ipv6 else ("refused", "wrong_address")
    Asker(agent, 8510, "outside", WAN6).is_(*over_ipv6)
    Asker(agent, 8510, "shop", namespace=f"/proc/{docker.init_pid(shop)}/ns/net").is_("served")
    Asker(agent, 8511, "host", "127.0.0.1").is_("refused", "wrong_port", ["-p 8511:80"])
    Asker(agent, 8512).is_("refused", "wrong_address")
    assert {path["outcome"] for path in agent.json("why", "shop")["paths"]} == {"served", "refused"}

    sh("iptables -I DOCKER-USER ! -s 11.0.0.0/8 -j DROP")
    defer(sh, "iptables -F DOCKER-USER; iptables -A DOCKER-USER -j RETURN")
    outside.is_mended(outside.is_("dropped", "filtered", ["the reply is dropped", "DOCKER-USER"]))
    docker("pause", shop.id)
    host.is_mended(host.is_("dropped", "paused"))


@case(SYSTEMD, wide=OTHER_HOSTS)
def docker() -> None:
    dockers_paths_are_followed(Docker())


@case(wide=[SYSTEMD, OTHER_HOSTS[2]])
def docker_without_its_proxy() -> None:
    clients.plug_in_outside()
    docker, agent = Docker({"userland-proxy": False}), patient_agent()
    shop = docker.publish("shop", 8513)
    agent.knows(8513, shop.id, "shop")
    Asker(agent, 8513).is_("served")
    Asker(agent, 8513, "host", "127.0.0.1").is_("served")
    Asker(agent, 8513, "shop", namespace=f"/proc/{docker.init_pid(shop)}/ns/net").is_("served")
    sh("iptables -t nat -I PREROUTING -p tcp --dport 8513 -j ACCEPT")
    defer(sh, "iptables -t nat -D PREROUTING 1")
    # The first client may fill the socket's queue, since Docker 28 asks for the shortest.
    for _ in range(2):
        Asker(agent, 8513).is_("dropped", "no_listener", ["only reserves the port"])


@case(wide=[SYSTEMD])
def podman() -> None:
    clients.plug_in_outside()
    sh("iptables -P FORWARD ACCEPT")
    podman, agent = Podman(), patient_agent()
    echo = "socat UDP-RECVFROM:53,fork EXEC:cat & " + web_server("wiki")
    wiki = podman.start("wiki", echo, "-p", "8514:80", "-p", "8514:53/udp", *HOST_PROGRAMS)
    agent.knows(8514, wiki.id, "wiki")
    asker = Asker(agent, 8514)
    assert asker.is_("served")["rule"]["writer"] == "Podman"
    Asker(agent, 8514, protocol="udp").is_("served")
    Asker(agent, 8514, "host", "127.0.0.1").is_("served")
    sh("nft 'table inet site { chain forward { type filter hook forward priority 10; policy drop; }; }'")
    defer(sh, "nft delete table inet site")
    asker.is_mended(asker.is_("dropped", "filtered", ["the policy of inet site forward"]))
    Asker(agent, 8514, protocol="udp").is_("dropped", "filtered")


@case(wide=[SYSTEMD], seconds=600)
def rootless_podman() -> None:
    podman, agent = RootlessPodman(), patient_agent()
    clients.plug_in_outside()
    for port, network in ((8515, "pasta"), (8517, "slirp4netns")):
        script = "httpd -p 127.0.0.1:81 -h /www; " + web_server(network).replace("-p 80", "-p 0.0.0.0:80")
        app = podman.start(
            network, script, f"--network={network}", "-p", f"{port}:80", "-p", f"{port + 1}:81"
        )
        eventually(lambda: net.answer(port) == network)  # noqa: B023
        agent.knows(port, app.id)
        assert Asker(agent, port).is_("served")["reaches"]["holders"][0]["comm"] == "httpd"
        Asker(agent, port, "host", "127.0.0.1").is_("served")
        Asker(agent, port + 1).is_("refused", "wrong_address", ["127.0.0.1:81"])
    Asker(agent, 8515, "host", "::1").is_("refused", "wrong_address", ["0.0.0.0:80"])
