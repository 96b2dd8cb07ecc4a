"""Live containers that traffic does not reach, under real engines, and look-alikes that it does reach."""

import signal
from collections.abc import Callable, Sequence

from rig import alarmist, net
from rig.agent import Agent, Cli
from rig.broken import Broken
from rig.catalog import OTHER_HOSTS, SYSTEMD, case
from rig.containerd import HOST_PROGRAMS as TASK_PROGRAMS
from rig.containerd import Pod
from rig.engines import HOST_PROGRAMS, Container, Docker, Engine, Podman, RootlessPodman
from rig.judge import engine_agent
from rig.system import Background, defer, eventually, run, send_signal, sh
from rig.webhook import Receiver

NO_PROXY = {"userland-proxy": False}
OTHER_DOCKERS = (OTHER_HOSTS[0], OTHER_HOSTS[2])
RECORD_UDP = "exec /usr/bin/socat -u UDP-RECV:80 CREATE:/tmp/got"


def keep_nat_table() -> str:
    """Returns the command that puts iptables' NAT table back as it is now."""
    sh("iptables-save -t nat > /tmp/nat")
    return "iptables-restore < /tmp/nat"


@case(SYSTEMD)
def podman_forward_wiped() -> None:
    """A firewall reload drops netavark's table. conmon still listens, and never accepts."""
    podman, receiver = Podman(), Receiver(9098)
    agent = engine_agent("--broken-webhook", receiver.url)
    vault = podman.publish("vault", 8410)
    agent.knows(8410, vault.id, "vault")
    run("nft", "delete", "table", "inet", "netavark")
    broken = Broken(agent, "lost_forward", 8410, vault)
    found = broken.is_found()
    assert "conmon" in found["evidence"] and not found["remedy"]["reclaimable"]

    agent.stop()
    agent.start()
    assert agent.json("scan")["broken"][0]["since"] == agent.json("why", "vault")["broken"][0]["since"]
    assert broken.is_mended_by_its_fix() == [f"podman network reload {vault.id[:12]}"]
    assert net.answer(8410) == "vault"
    eventually(lambda: len(receiver.accepted) == 2)
    assert [(call["status"], call["broken"]["port"], "leak" in call) for call in receiver.accepted] == [
        ("firing", 8410, False),
        ("resolved", 8410, False),
    ]


def docker_loses(script: str, fix: str) -> None:
    docker, agent = Docker(NO_PROXY), engine_agent()
    host, outside = net.outside_host()
    if fix == "docker":
        docker.publish("neighbour", 8412)
    vault = docker.publish("vault", 8411, "--stop-signal", "KILL")
    agent.knows(8411, vault.id, "vault")
    fetch = (*outside, "curl", "-sm", 2, f"{host}:8411")
    assert run(*fetch).out.strip() == "vault"
    sh(script)
    assert run(*fetch, status=None).status != 0
    broken = Broken(agent, "lost_forward", 8411, vault)
    assert "dockerd" in broken.is_found()["evidence"]
    assert broken.is_mended_by_its_fix()[0].startswith(fix)
    eventually(lambda: run(*fetch).out.strip() == "vault")


@case(wide=(SYSTEMD, *OTHER_DOCKERS))
def docker_rule_deleted() -> None:
    docker_loses(
        "iptables -t nat -S DOCKER | sed -n '/8411/s/^-A/-D/p' | xargs -L1 iptables -t nat", "docker"
    )


@case(wide=(SYSTEMD, *OTHER_DOCKERS))
def docker_jump_flushed() -> None:
    """The host's own packets still get through, so a test on the node finds nothing wrong."""
    docker_loses("iptables -t nat -F PREROUTING", "systemctl")


@case(wide=[SYSTEMD])
def cni_forward_wiped() -> None:
    """No socket holds the port and no engine lists it, so only the rule that was seen before tells."""
    agent = engine_agent()
    ingress = Pod("ingress", 8413)
    agent.knows(8413, ingress.container.id, "ingress")
    restore = keep_nat_table()
    run("iptables", "-t", "nat", "-F", "CNI-HOSTPORT-DNAT")
    broken = Broken(agent, "lost_forward", 8413, ingress.container)
    broken.is_found(cold=False)
    assert agent.json("why", 8413)["verdict"] == "in_use"
    sh(restore)
    broken.recovers()

    run("iptables", "-t", "nat", "-F", "PREROUTING")
    assert "jump" in broken.is_found()["evidence"]
    sh(restore)
    broken.recovers()
    ingress.remove()
    assert agent.finds_nothing()


def flow_passes_by(agent: Agent, owner: Container, port: int, heard: Callable[[], str], local: bool) -> None:
    host, outside = net.outside_host()
    there: Sequence[str] = [] if local else outside
    host = "127.0.0.1" if local else host
    defer(run, "conntrack", "-D", "-p", "udp", status=None)

    def send_steadily(word: str, to: int) -> None:
        script = f"exec 3> /dev/udp/{host}/{to}; while :; do echo {word} >&3; sleep 0.5; done 2> /dev/null"
        Background(*there, "bash", "-c", script)

    def entries(to: int, *filters: str) -> list[str]:
        listed = run("conntrack", "-L", "-o", "id", "-p", "udp", "--dport", to, *filters).out
        return [line.rpartition("id=")[2] for line in listed.splitlines()]

    send_steadily("early", port)
    send_steadily("elsewhere", port + 1)
    eventually(lambda: "early" in heard())
    bystanders = entries(port) + entries(port + 1)
    restore = keep_nat_table()
    sh("iptables -t nat -F PREROUTING; iptables -t nat -F OUTPUT")
    send_steadily("steady", port)
    eventually(lambda: entries(port, "--reply-src", host))
    sh(restore)

    broken = Broken(agent, "bypassing_flow", port, owner, "udp")
    assert broken.is_found()["remedy"]["reclaimable"]
    assert agent.json("reclaim", f"{port}/udp")["outcome"] == "planned"
    assert "steady" not in heard()
    assert "deleted 1 untranslated UDP flow" in agent.text("reclaim", f"{port}/udp", "--yes").out
    eventually(lambda: "steady" in heard())
    assert len(bystanders) == 2 and set(bystanders) < set(entries(port) + entries(port + 1))
    broken.recovers()


@case(wide=(SYSTEMD, *OTHER_HOSTS))
def cni_flow_without_nat() -> None:
    agent = engine_agent()
    syslog = Pod("syslog", 8426, "udp", f"ln -s usr/lib usr/lib64 /; {RECORD_UDP}", TASK_PROGRAMS)
    agent.knows(8426, syslog.container.id, "syslog")
    flow_passes_by(agent, syslog.container, 8426, (syslog.task.root / "tmp/got").read_text, local=False)


@case(wide=(SYSTEMD, *OTHER_DOCKERS))
def docker_local_flow_without_nat() -> None:
    """A program of the host's sends to loopback, where dockerd holds the port and never reads."""
    docker, agent = Docker(NO_PROXY), engine_agent()
    statsd = docker.start("statsd", RECORD_UDP, "-p", "8428:80/udp", *HOST_PROGRAMS)
    agent.knows(8428, statsd.id, "statsd")
    flow_passes_by(agent, statsd, 8428, lambda: docker("exec", "statsd", "cat", "/tmp/got").out, local=True)


@case(wide=[SYSTEMD])
def docker_flow_through_the_proxy_loses_its_sender() -> None:
    """The flows from loopback and from Docker's own bridge belong to the proxy."""
    docker, agent = Docker(), engine_agent()
    host, outside = net.outside_host()
    record = "exec /usr/bin/socat -u UDP-RECVFROM:80,fork SYSTEM:'echo $SOCAT_PEERADDR >> /tmp/got'"
    statsd = docker.start("statsd", record, "-p", "8429:80/udp", *HOST_PROGRAMS)
    agent.knows(8429, statsd.id, "statsd")
    steadily = "exec 3> /dev/udp/{}/8429; while :; do echo hit >&3; sleep 1; done"
    docker.start(
        "insider",
        f"while :; do echo hit; sleep 1; done | /usr/bin/socat -u - UDP:{host}:8429",
        *HOST_PROGRAMS,
    )
    Background("bash", "-c", steadily.format("127.0.0.1"))
    defer(run, "conntrack", "-D", "-p", "udp", status=None)
    restore = keep_nat_table()
    sh("iptables -t nat -F PREROUTING")
    Background(*outside, "bash", "-c", steadily.format(host))
    eventually(lambda: "src=10.23.0.2" in run("conntrack", "-L", "-p", "udp", "--reply-src", host).out)
    sh(restore)

    broken = Broken(agent, "bypassing_flow", 8429, statsd, "udp")
    evidence = broken.is_found()["evidence"]
    assert "1 UDP flow " in evidence and "address is lost" in evidence
    assert "10.23.0.2" not in docker("exec", "statsd", "cat", "/tmp/got").out
    assert agent.json("reclaim", "8429/udp", "--yes")["outcome"] == "done"
    eventually(lambda: "10.23.0.2" in docker("exec", "statsd", "cat", "/tmp/got").out)
    broken.recovers()


def forwarder_dies(engine: Engine, port: int, *flags: str) -> None:
    agent, feed = engine_agent(), engine.publish("feed", port, "--stop-signal", "KILL", *flags)
    agent.knows(port, feed.id, "feed")
    send_signal(signal.SIGKILL, *net.holders(port))
    eventually(lambda: not net.holders(port))
    broken = Broken(agent, "lost_forward", port, feed)
    (command,) = broken.is_found()["remedy"]["commands"]
    assert "is broken" in agent.text("ports", port).out
    sh(command)
    eventually(lambda: net.answer(port) == "feed")
    broken.recovers()


@case(wide=[SYSTEMD])
def rootlessport_dies() -> None:
    podman = RootlessPodman()
    podman.network("feeds", "10.78.11.0/24", "--disable-dns")
    forwarder_dies(podman, 8566, "--network", "feeds")


@case(wide=[SYSTEMD])
def pasta_dies() -> None:
    forwarder_dies(RootlessPodman(), 8567)


@case(wide=[SYSTEMD])
def docker_proxy_dies_where_there_is_no_rule() -> None:
    forwarder_dies(Docker({"iptables": False}), 8568)


@case(wide=(SYSTEMD, *OTHER_DOCKERS))
def ok_served_by_the_proxy_alone() -> None:
    docker, agent = Docker(), engine_agent()
    shop = docker.publish("shop", 8414)
    docker.start("statsd", RECORD_UDP, "-p", "8415:80/udp", *HOST_PROGRAMS)
    agent.knows(8414, shop.id, "shop")
    Background("bash", "-c", "exec 3> /dev/udp/127.0.0.1/8415; while :; do echo hit >&3; sleep 0.5; done")
    defer(docker.service, "restart")
    run("iptables", "-t", "nat", "-F")
    agent.stays_quiet(12)
    assert Cli().finds_nothing() and net.answer(8414) == "shop"
    assert "hit" in docker("exec", "statsd", "cat", "/tmp/got").out
    alarmist.spares(agent, 8414, lambda: net.answer(8414) == "shop" and net.held_by(8415, "docker-proxy"))


@case(wide=(SYSTEMD, *OTHER_DOCKERS))
def ok_docker_leaves_the_rules_to_the_administrator() -> None:
    docker, agent = Docker({**NO_PROXY, "iptables": False, "ip6tables": False}), engine_agent()
    shop = docker.start("shop", "exec sleep 1000", "-p", "8416:80")
    agent.knows(8416, shop.id, "shop")
    assert net.held_by(8416, "dockerd") and not any("8416" in rule for rule in net.nat_rules())
    agent.stays_quiet(12)
    assert Cli().finds_nothing()
    alarmist.spares(agent, 8416, lambda: net.held_by(8416, "dockerd"))


@case(wide=[SYSTEMD])
def ok_an_administrators_rule_stands_in_for_podmans() -> None:
    podman, agent = Podman(), engine_agent()
    mail = podman.publish("mail", 8429)
    agent.knows(8429, mail.id, "mail")
    target = podman.inspect(mail, ".NetworkSettings.IPAddress")
    rule = f"fib daddr type local tcp dport 8429 dnat to {target}:80"
    chains = (
        f"chain {hook} {{ type nat hook {hook} priority -101; {rule}; }};"
        for hook in ("prerouting", "output")
    )
    run("nft", f"table ip mine {{ {' '.join(chains)} }}; delete table inet netavark")
    defer(sh, "nft delete table ip mine", None)
    agent.stays_quiet(12)
    assert Cli().finds_nothing() and net.answer(8429, "10.88.0.1") == "mail"
    alarmist.spares(agent, 8429, lambda: net.answer(8429, "10.88.0.1") == "mail")
    run("nft", "delete", "table", "ip", "mine")
    Broken(agent, "lost_forward", 8429, mail).is_found()


@case(wide=[SYSTEMD])
def ok_ports_that_need_no_rule_here() -> None:
    """Rootless, on an internal network, and disconnected while it runs."""
    podman, rootless, agent = Podman(), RootlessPodman(), engine_agent()
    rootless.publish("mine", 8417)
    podman("network", "create", "--internal", "--disable-dns", "inside")
    defer(podman, "network", "rm", "-f", "-t", 0, "inside")
    podman.start("closed", "exec sleep 1000", "--network", "inside", "-p", "8418:80")
    leaver = podman.publish("leaver", 8419)
    agent.knows(8419, leaver.id, "leaver")
    podman("network", "disconnect", "podman", "leaver")
    agent.stays_quiet(12)
    assert Cli().finds_nothing()
    alarmist.spares(
        agent, 8417, lambda: net.answer(8417) == "mine" and net.holders(8418) and net.holders(8419)
    )
