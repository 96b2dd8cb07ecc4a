"""Real firewalld, as the firewall that is reloaded and as the keeper of Podman's rules."""

import signal
from pathlib import Path

from rig import alarmist, net
from rig.broken import Broken
from rig.catalog import Guest, case
from rig.engines import Docker, Podman
from rig.judge import Leak, engine_agent
from rig.system import Background, defer, eventually, run, send_signal, sh, succeeds

FIREWALLD = Guest(extra="firewalld")


def start_firewalld(backend: str = "nftables") -> None:
    # polkit is only unpacked, and firewalld would wait for it at each call.
    sh("rm -f /usr/share/dbus-1/system-services/org.freedesktop.PolicyKit1.service")
    sh("mkdir -p /etc/firewalld; systemctl start dbus; systemctl reload dbus")
    Path("/etc/firewalld/firewalld.conf").write_text(f"FirewallBackend={backend}\n")
    daemon = Background("firewalld", "--nofork", "--nopid", "--log-target", "console")
    defer(daemon.process.wait, 60)
    defer(daemon.process.terminate)
    eventually(lambda: succeeds("firewall-cmd", "--state"), 180)


def podman_with(driver: str) -> Podman:
    settings = Path("/etc/containers/containers.conf.d/firewall.conf")
    settings.parent.mkdir(exist_ok=True)
    settings.write_text(f'[network]\nfirewall_driver = "{driver}"\n')
    defer(settings.unlink)
    return Podman()


def reload_cuts_podman_off(driver: str, backend: str) -> None:
    start_firewalld(backend)
    podman, agent = podman_with(driver), engine_agent(grace=10)
    host, outside = net.outside_host()
    vault = podman.publish("vault", 8430)
    agent.knows(8430, vault.id, "vault")
    agent.stays_quiet()
    run("firewall-cmd", "--reload")
    assert net.answer(8430) is None
    broken = Broken(agent, "lost_forward", 8430, vault)
    broken.is_found()
    assert broken.is_mended_by_its_fix() == [f"podman network reload {vault.id[:12]}"]
    assert net.answer(8430) == run(*outside, "curl", "-sm", 5, f"{host}:8430").out.strip() == "vault"


@case(wide=[FIREWALLD], seconds=600)
def reload_drops_the_rules_of_netavarks_firewalld_driver() -> None:
    reload_cuts_podman_off("firewalld", "nftables")


@case(wide=[FIREWALLD], seconds=600)
def reload_drops_netavarks_iptables_rules() -> None:
    """With its nftables backend, firewalld leaves them alone."""
    reload_cuts_podman_off("iptables", "iptables")


@case(wide=[FIREWALLD], seconds=600)
def firewalld_keeps_a_dead_containers_rules() -> None:
    start_firewalld()
    podman, agent = podman_with("firewalld"), engine_agent(grace=10)
    podman.publish("neighbour", 8432)
    vault = podman.publish("vault", 8431)
    agent.knows(8431, vault.id, "vault")
    send_signal(signal.SIGKILL, int(podman.inspect(vault, ".State.ConmonPid")), podman.init_pid(vault))

    leak = Leak(agent, "stale_forward", 8431, vault, lambda: sh("nft list ruleset | grep 8431", None).out)
    assert not leak.is_found()["remedy"]["reclaimable"]
    sh("\n".join(leak.is_not_reclaimed()["commands"]))
    assert not leak.exists()
    leak.clears()
    assert net.answer(8432) == "neighbour"
    agent.stop()


@case(wide=[FIREWALLD], seconds=600)
def ok_docker_writes_its_rules_again_after_a_reload() -> None:
    start_firewalld()
    defer(Docker.service, "stop")
    docker, agent = Docker({"userland-proxy": False}), engine_agent(grace=30)
    shop = docker.publish("shop", 8433, "--stop-signal", "KILL")
    agent.knows(8433, shop.id, "shop")
    run("firewall-cmd", "--reload")
    eventually(lambda: net.answer(8433) == "shop")
    agent.stays_quiet()
    alarmist.spares(agent, 8433, lambda: net.answer(8433) == "shop")
