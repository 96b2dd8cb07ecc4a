"""Ports that real Docker leaves behind."""

import signal
from pathlib import Path

from rig import net
from rig.agent import Cli, holders_of
from rig.catalog import OTHER_HOSTS, SYSTEMD, case, elsewhere
from rig.engines import HOST_PROGRAMS, Docker, web_server
from rig.judge import Leak, engine_agent, socket_agent
from rig.system import defer, eventually, has_exited, run, send_signal, sh


def docker_forwards(port: int) -> list[str]:
    return [rule for rule in net.nat_rules("DOCKER") if f"--dport {port} " in rule]


@case(SYSTEMD, wide=(*OTHER_HOSTS, *elsewhere(SYSTEMD)))
def docker_proxy_orphaned() -> None:
    """dockerd crashes while its proxies are wedged. It comes back and forgets the container."""
    docker, agent = Docker(), socket_agent()
    web = docker.publish("web", 80)
    agent.knows(80, web.id, "web")
    proxies = net.held_by(80, "docker-proxy")
    send_signal(signal.SIGSTOP, *proxies)
    docker.crash_with(web)
    docker.remove(web)

    leak = Leak(agent, "orphaned_proxy", 80, web, lambda: net.held_by(80, "docker-proxy"))
    found = leak.is_found()
    assert holders_of(found) == net.holders(80)
    assert found["owner"]["runtime"] == "docker"
    assert "web" in agent.webhook.accepted[0]["text"]
    assert "web" in agent.log
    table = agent.text("scan", status=1).out
    assert all(word in table for word in ("80", "web", "docker-proxy"))
    leak.is_reclaimed()


@case(SYSTEMD, wide=OTHER_HOSTS)
def docker_daemon_stalled() -> None:
    """dockerd hangs and the container dies, so nobody ends its proxies."""
    docker, agent = Docker(), socket_agent()
    shop = docker.publish("shop", 8101)
    agent.knows(8101, shop.id, "shop")
    init = docker.init_pid(shop)
    docker.freeze()
    send_signal(signal.SIGKILL, init)

    leak = Leak(agent, "orphaned_proxy", 8101, shop, lambda: net.held_by(8101, "docker-proxy"))
    leak.is_found()
    eventually(lambda: "docker" in agent.metrics().sources_down())
    assert "docker" in [spot["source"] for spot in agent.json("scan", status=1)["blind_spots"]]
    leak.is_reclaimed()
    assert not docker_forwards(8101)
    docker.thaw()
    eventually(lambda: not agent.metrics().sources_down())


@case(SYSTEMD, wide=(*OTHER_HOSTS, *elsewhere(SYSTEMD)))
def docker_rule_restored() -> None:
    """A firewall tool saves the rules, the container is removed, and the tool puts them back."""
    docker, agent = Docker(), engine_agent(grace=18)
    api = docker.publish("api", 8081)
    agent.knows(8081, api.id, "api")
    saved, (stale,) = run("iptables-save", "-t", "nat").out, docker_forwards(8081)
    docker.remove(api)
    run("iptables-restore", stdin=saved)

    leak = Leak(agent, "stale_forward", 8081, api, lambda: docker_forwards(8081))
    leak.is_found()
    assert not net.holders(8081)
    (deleted,) = leak.is_reclaimed()["ports"][0]["done"]

    agent.stop()
    sh(deleted["restore_command"])
    assert docker_forwards(8081) == [stale]
    sh(f"iptables -t nat -D {stale.removeprefix('-A')}")


@case(wide=[SYSTEMD])
def docker_udp_and_ipv6_proxies() -> None:
    """Each protocol of a port is one leak, however many addresses and rules it has."""
    docker, agent = Docker(), socket_agent()
    script = f"socat -u UDP-RECV:53 /dev/null & {web_server('dns')}"
    dns = docker.start("dns", script, "-p", "5353:53/udp", "-p", "[::1]:5353:80", *HOST_PROGRAMS)
    eventually(lambda: net.answer(5353, "::1") == "dns")
    agent.knows(5353, dns.id, "dns")
    init = docker.init_pid(dns)
    docker.freeze()
    send_signal(signal.SIGKILL, init)

    eventually(lambda: len(agent.webhook.accepted) == 2)
    leaks = {leak["protocol"]: leak for leak in agent.leaks()}
    sockets = {
        protocol: {claim["address"] for claim in leak["claims"] if claim["type"] == "socket"}
        for protocol, leak in leaks.items()
    }
    assert sockets == {"tcp": {"::1"}, "udp": {"0.0.0.0", "::"}}
    assert {(leak["kind"], leak["owner"]["name"]) for leak in leaks.values()} == {("orphaned_proxy", "dns")}

    assert agent.json("reclaim", "--owner", "dns", "--yes")["outcome"] == "done"
    assert not net.holders(5353) and not docker_forwards(5353)
    eventually(lambda: agent.webhook.history() == [("firing", 5353)] * 2 + [("resolved", 5353)] * 2)


@case(wide=(SYSTEMD,))
def docker_no_proxy_stalled() -> None:
    """Without the userland proxy the port's only holder is dockerd, which every container needs."""
    docker, agent = Docker({"userland-proxy": False}), socket_agent()
    cart = docker.publish("cart", 8102)
    agent.knows(8102, cart.id, "cart")
    init = docker.init_pid(cart)
    docker.freeze()
    send_signal(signal.SIGKILL, init)

    leak = Leak(agent, "orphaned_proxy", 8102, cart, lambda: net.held_by(8102, "dockerd"))
    leak.is_found()
    assert "dockerd" in str(leak.is_not_reclaimed())
    docker.thaw()
    leak.clears()


@case(wide=(SYSTEMD,))
def docker_proxy_misroutes() -> None:
    """Proxies outlive dockerd, and the next container gets the address that they forward to."""
    wrapper = Path("/opt/proxy-wrapper")
    sh('cp "$(command -v docker-proxy)" /opt/docker-proxy-current')  # its name on RHEL 7
    wrapper.write_text('#!/bin/sh\nexec setpriv --pdeathsig clear /opt/docker-proxy-current "$@"\n')
    wrapper.chmod(0o755)
    docker, agent = Docker({"userland-proxy-path": str(wrapper)}), socket_agent()
    blog = docker.publish("blog", 8103)
    agent.knows(8103, blog.id, "blog")
    proxies = net.held_by(8103, "docker-proxy-cu")
    defer(send_signal, signal.SIGKILL, *proxies)
    docker.crash_with(blog)
    docker.remove(blog)
    docker.publish("payroll", 8104)

    leak = Leak(
        agent, "orphaned_proxy", 8103, blog, lambda: net.answer(8103) == "payroll", misroutes_to="payroll"
    )
    leak.is_found()
    leak.is_reclaimed()
    assert all(map(has_exited, proxies))
    assert net.answer(8104) == "payroll"


@case(wide=[SYSTEMD, OTHER_HOSTS[0], OTHER_HOSTS[2]], seconds=600)
def docker_with_userns_remap() -> None:
    """Its containers are in the containerd namespace moby-UID.GID, and under another data directory."""
    defer(Docker.service, "stop")
    docker, agent = Docker({"userns-remap": "user"}), socket_agent()
    web = docker.publish("remapped", 8109)
    agent.knows(8109, web.id, "remapped")
    assert Cli().finds_nothing()
    assert {claim["owner"]["runtime"] for claim in Cli().claims(8109)} == {"docker"}
    send_signal(signal.SIGSTOP, *net.held_by(8109, "docker-proxy"))
    docker.crash_with(web)
    leak = Leak(agent, "orphaned_proxy", 8109, web, lambda: net.holders(8109))
    leak.is_found()
    leak.is_reclaimed()
