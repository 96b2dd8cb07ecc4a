"""`why` under real ufw, fail2ban, firewalld and IPVS: each one's own names and commands."""

from pathlib import Path

from cases.exposed import agrees, close, has
from cases.firewalld import FIREWALLD, start_firewalld
from cases.paths import daemon, published
from cases.random_paths import FIREWALLS
from rig import bridged
from rig.agent import Cli
from rig.bridged import Bridged
from rig.catalog import case
from rig.clients import NEIGHBOUR, OTHER_NEIGHBOUR, WAN, WAN6, Asker
from rig.system import Background, defer, eventually, run, sh, succeeds


@case(wide=[FIREWALLS], seconds=900)
def ufw() -> None:
    agent, _ = published(8520)
    daemon(8521), daemon(8522), daemon(8523, "::")
    sh("cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw/; ufw --force enable")
    defer(sh, "ufw disable")
    everyone = Asker(agent, 8521, "outside")
    path = everyone.is_("dropped", "filtered", ["ufw's default for incoming traffic"])
    assert path["rule"]["writer"] == "ufw"
    everyone.is_mended(path)
    Asker(agent, 8522).is_("dropped", "filtered")
    Asker(agent, 8522, "host", "127.0.0.1").is_("served")
    Asker(agent, 8523, "outside", WAN6).is_("dropped", "filtered")

    run("ufw", "deny", "8521/tcp")
    one = Asker(agent, 8521)
    one.is_mended(one.is_("dropped", "filtered", ["`ufw deny 8521/tcp`"]))
    everyone.is_mended(everyone.is_("dropped", "filtered"))
    run("ufw", "limit", "8522/tcp")
    assert Asker(agent, 8522).path()["outcome"] == "depends"

    routed = Asker(agent, 8520)
    routed.is_mended(routed.is_("dropped", "filtered", ["ufw's default for routed traffic"]))
    Asker(agent, 8520, OTHER_NEIGHBOUR).is_("dropped", "filtered")

    # As Docker does it.
    run("iptables", "-I", "FORWARD", "-j", "ACCEPT")
    run("ufw", "delete", "limit", "8522/tcp")
    found = agrees(agent, [8520, 8521, 8522, 8523])
    assert (
        found[8520]["firewall"]["reason"] == "ufw's default for incoming traffic"
        and not found[8521]["surprise"]
    )
    close(found[8520])
    assert list(agrees(agent, [8520, 8521, 8522, 8523])) == [8521]


@case(wide=[FIREWALLS], seconds=900)
def fail2ban() -> None:
    agent, _ = published(8533)
    jails = {"nftables": 8524, "iptables-multiport": 8525, "iptables-ipset-proto6": 8526}
    Path("/tmp/web.log").touch()
    settings = "enabled = true\nbackend = polling\nfilter = nginx-http-auth\nlogpath = /tmp/web.log\n"
    jail = "".join(
        f"[j{port}]\n{settings}port = {port}\nbanaction = {action}\n" for action, port in jails.items()
    )
    jail += f"[web]\n{settings}port = 8533\n"
    Path("/etc/fail2ban/jail.local").write_text(f"[sshd]\nenabled = false\n{jail}")
    sh("mkdir -p /run/fail2ban /var/lib/fail2ban")
    Background("fail2ban-server", "-f", "start")
    eventually(lambda: succeeds("fail2ban-client", "status", "j8526"), 300)
    defer(run, "fail2ban-client", "stop")
    for port in jails.values():
        daemon(port)
        run("fail2ban-client", "set", f"j{port}", "banip", NEIGHBOUR, OTHER_NEIGHBOUR)
        banned = Asker(Cli(), port)
        path = banned.is_("refused", "filtered", [f"fail2ban's jail j{port}"])
        Asker(Cli(), port, "outside").is_("served")
        banned.is_mended(path)
        Asker(Cli(), port, OTHER_NEIGHBOUR).is_("refused", "filtered")

    run("fail2ban-client", "set", "web", "banip", NEIGHBOUR)
    eventually(lambda: agent.text("exposed", status=1))
    found = agrees(agent, [*jails.values(), 8533])
    assert found[8533]["firewall"]["reason"] == "fail2ban's jail web" and not has(
        found[8526], OTHER_NEIGHBOUR
    )
    with Path("/etc/fail2ban/jail.local").open("a") as file:
        file.write(found[8533]["remedy"]["summary"].split("`")[1] + "\n")
    run("fail2ban-client", "restart", "web")
    run("fail2ban-client", "set", "web", "banip", NEIGHBOUR)
    Asker(agent, 8533).is_("dropped", "filtered", ["fail2ban's jail web"])
    Asker(agent, 8533, "outside").is_("served")
    agent.text("exposed")


@case(wide=[FIREWALLD], seconds=900)
def firewalld() -> None:
    agent, _ = published(8527)
    start_firewalld()
    daemon(8528), daemon(8529), daemon(8530, "::")
    Asker(agent, 8527).is_("served")
    Asker(agent, 8529, "host", "127.0.0.1").is_("served")
    for asker in (Asker(agent, 8528, "outside"), Asker(agent, 8529), Asker(agent, 8530, "outside", WAN6)):
        path = asker.is_("refused", "filtered", ["firewalld's zone public"])
        asker.is_mended(path)
    Asker(agent, 8529, OTHER_NEIGHBOUR).is_("refused", "filtered")
    run("firewall-cmd", "--reload")
    Asker(agent, 8528, "outside").is_("served")
    run("firewall-cmd", f"--add-rich-rule=rule family=ipv4 source address={NEIGHBOUR} drop")
    denied = Asker(agent, 8528)
    denied.is_mended(denied.is_("dropped", "filtered"))
    Asker(agent, 8529).is_("served")
    found = agrees(agent, [8527, 8528, 8529, 8530])
    assert [port for port, it in found.items() if it["bypasses_firewall"]] == [8527]
    close(found[8527])
    assert 8527 not in agrees(agent, [8527, 8528, 8529, 8530])


@case(wide=[FIREWALLS])
def ipvs() -> None:
    agent, shop = published(8531)
    other = Bridged(3)
    other.sh(f"ip route add default via {bridged.HOST}")
    run("ipvsadm", "-A", "-t", f"{WAN}:8532", "-s", "rr")
    defer(run, "ipvsadm", "-C")
    outside, host = Asker(agent, 8532), Asker(agent, 8532, "host")
    outside.is_("refused", "no_listener", ["has no backend"])
    for backend in (shop, other):
        run("ipvsadm", "-a", "-t", f"{WAN}:8532", "-r", f"{backend.address}:80", "-m")
    for tracked in (0, 1):
        run("sysctl", "-qw", f"net.ipv4.vs.conntrack={tracked}")
        host.is_("served")
        backends = outside.is_("served")["backends"]
        assert [backend["reaches"]["owner"]["id"] for backend in backends] == [shop.id, other.id]
    assert agent.json("why", 8532)["verdict"] == "in_use"
    run("ipvsadm", "-a", "-t", f"{WAN}:8532", "-r", f"{other.address}:81", "-m")
    assert {outside.gets() for _ in range(3)} == {"served", "refused"}
    path = outside.path()
    assert (path["outcome"], path["cause"]) == ("depends", "wrong_port") and "1 of the 3" in path["reason"], (
        path
    )
