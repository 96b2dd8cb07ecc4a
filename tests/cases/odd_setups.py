"""Odd but working set-ups, each of which defeats one short cut to "it is dead"."""

import ctypes
import os
import secrets
import signal
from collections.abc import Callable
from pathlib import Path

from rig import alarmist, bridged, net
from rig.agent import Agent, Cli
from rig.bridged import HOST, Bridged
from rig.catalog import BARE, SYSTEMD, case
from rig.containerd import Task
from rig.engines import Docker, web_server
from rig.judge import is_no_leak, patient_agent, reclaim_refuses
from rig.processes import Process, Puppet
from rig.shaped import CGROUPS, Shaped, move
from rig.system import defer, eventually, has_exited, run, send_signal, sh

SYS_EXIT = 60
"""Ends one thread, on amd64."""


def keeps_serving(agent: Agent, port: int, serves: Callable[[], object]) -> None:
    is_no_leak(agent, port, serves)
    reclaim_refuses(Cli(), port)
    assert serves(), "reclaim refused, but changed something"


def serve_on(port: int, name: str) -> None:
    net.serve(net.listener(port), name)


def set_sysctl(name: str, value: int) -> None:
    defer(run, "sysctl", f"{name}={run('sysctl', '-n', name).out.strip()}")
    run("sysctl", f"{name}={value}")


@case(wide=[BARE])
def ok_main_thread_has_left() -> None:
    """The server's `main` ends in pthread_exit. Its init shows as a zombie, and its workers serve on."""
    agent, container = Agent("--interval", "1s"), Shaped()

    def leave_on_signal() -> None:
        signal.signal(signal.SIGUSR1, lambda *_: ctypes.CDLL(None).syscall(SYS_EXIT, 0))

    init = container.start(leave_on_signal, lambda: serve_on(8601, "threads"))
    agent.knows(8601, container.id)
    assert net.answer(8601) == "threads"
    send_signal(signal.SIGUSR1, init.pid)
    keeps_serving(agent, 8601, lambda: has_exited(init.pid) and net.answer(8601) == "threads")


@case(wide=[BARE])
def ok_address_is_only_a_local_route() -> None:
    """An edge server answers for a whole block with AnyIP, so no interface has the rule's address."""
    bridged.bridge()
    edge = Bridged(2)
    edge.sh("ip link set lo up; ip route add local 10.77.0.64/28 dev lo")
    edge.address = "10.77.0.70"
    bridged.docker_iptables(edge, 8602)
    eventually(lambda: edge.answers(8602))
    keeps_serving(Agent("--interval", "1s"), 8602, lambda: edge.answers(8602))


@case(wide=[BARE])
def ok_namespace_kept_by_a_socket() -> None:
    """A balancer on the host binds in a container's network, as HAProxy's `namespace` does, and outlives it.
    The namespace has neither a process nor a name, so the verdict is wrong, and only the veto protects it."""
    bridged.bridge()
    agent, placeholder = Agent("--interval", "1s"), Bridged(2)
    placeholder.sh("iptables -t nat -A PREROUTING -p tcp --dport 80 -j REDIRECT --to-ports 81")
    bridged.docker_iptables(placeholder, 8603)

    def bind_in_there() -> None:
        with open("/proc/self/ns/net") as home, open(f"/proc/{placeholder.pid}/ns/net") as there:
            os.setns(there)
            listener = net.listener(81)
            os.setns(home)
        net.serve(listener, "balancer")

    move(Process(bind_in_there), "system.slice/balancer.service")
    eventually(lambda: net.answer(8603, HOST) == "balancer" and agent.claims(8603))
    placeholder.remove()
    eventually(lambda: "Automatic reclaim refuses: there is a sign of life" in agent.log)
    assert "accepts a connection" in reclaim_refuses(agent, 8603)["reason"]
    assert net.answer(8603, HOST) == "balancer"
    alarmist.spares(agent, 8603, lambda: net.answer(8603, HOST) == "balancer")


@case(wide=[BARE])
def ok_silent_to_all_but_one_client() -> None:
    """A vault ignores ARP, for which the host has a fixed entry, and drops all but its client's packets."""
    bridged.bridge()
    vault, (public, outside) = Bridged(2), net.outside_host()
    set_sysctl("net.ipv4.ip_forward", 1)
    vault.sh(f"""
        ip route add default via {HOST}
        sysctl net.ipv4.conf.all.arp_ignore=8
        iptables -A INPUT ! -s 10.23.0.2 -j DROP
        ip6tables -P INPUT DROP
    """)
    sh(f"ip neighbour replace {vault.address} lladdr 02:00:00:00:77:02 dev br77 nud permanent")
    bridged.docker_iptables(vault, 8604)

    def serves() -> bool:
        return run(*outside, "curl", "-sm", 5, f"{public}:8604", status=None).out == vault.id

    eventually(serves)
    run("curl", "-sm", 1, vault.address, status=28)
    keeps_serving(Agent("--interval", "1s"), 8604, serves)


@case(wide=[BARE])
def ok_reached_only_by_a_firewall_mark() -> None:
    """A tenant's network has a routing table of its own. The main one sends its addresses to the gateway."""
    bridged.bridge()
    agent, tenant = Agent("--interval", "1s"), Bridged(2)
    bridged.docker_iptables(tenant, 8605)
    agent.knows(8605, tenant.id)
    assert tenant.answers(8605)
    defer(sh, "ip link del lan; ip rule del fwmark 77")
    sh("""
        ip link add lan up type dummy
        ip address add 192.0.2.2/24 dev lan
        ip route add default via 192.0.2.1
        ip route add 10.77.0.0/24 dev br77 table 77
        ip rule add fwmark 77 table 77
        iptables -t mangle -A OUTPUT -p tcp --dport 8605 -j MARK --set-mark 77
        ip route del 10.77.0.0/24 dev br77
    """)
    assert "dev lan" in run("ip", "route", "get", tenant.address).out
    keeps_serving(agent, 8605, lambda: tenant.answers(8605))


@case(wide=[BARE])
def ok_clone_with_the_same_address_ends() -> None:
    """A restore is rehearsed on a cut-off network, in a clone with the original's addresses and MAC."""
    bridged.bridge()
    agent, original = Agent("--interval", "1s"), Bridged(2)
    bridged.docker_iptables(original, 8606)
    agent.knows(8606, original.id)
    clone = Bridged(2, addressed=False)
    run("ip", "link", "set", f"v{clone.pid}", "nomaster")
    clone.add_addresses(clone.address, clone.address6)
    eventually(lambda: original.answers(8606))
    agent.stays_quiet()
    clone.remove()
    keeps_serving(agent, 8606, lambda: original.answers(8606))


@case(wide=[BARE])
def ok_unit_named_after_a_dead_container() -> None:
    """`podman generate systemd` puts the id into the unit's name. While the container is down, a host program
    in that unit serves a maintenance page."""
    agent, container = Agent("--interval", "1s"), Shaped("machine.slice/libpod-{id}.scope")
    container.start(lambda: serve_on(8607, "shop"))
    agent.knows(8607, container.id)
    assert net.answer(8607) == "shop"
    page = Puppet()
    move(page, f"system.slice/container-{container.id}.service")
    container.remove()
    page.do(serve_on, 8607, "back soon")
    keeps_serving(agent, 8607, lambda: net.answer(8607) == "back soon")


@case(wide=[SYSTEMD])
def ok_moved_to_the_root_cgroup_for_real_time() -> None:
    """The usual way round a cgroup's lack of real-time budget. systemd removes the emptied scope."""
    docker, agent = Docker(), Agent("--interval", "2s", grace=3, forward_grace=3)
    mixer = docker.start("mixer", web_server("mixer", 8608), "--network", "host")
    eventually(lambda: net.answer(8608) == "mixer")
    agent.knows(8608, mixer.id, "mixer")
    init = docker.init_pid(mixer)
    scope = CGROUPS / Path(f"/proc/{init}/cgroup").read_text().strip().removeprefix("0::/")
    defer(send_signal, signal.SIGKILL, init)
    (CGROUPS / "cgroup.procs").write_text(str(init))
    run("chrt", "--fifo", "--pid", 1, init)
    eventually(lambda: not scope.exists())
    keeps_serving(agent, 8608, lambda: net.answer(8608) == "mixer")
    assert docker.inspect(mixer, ".State.Running") == "true"


@case(wide=[SYSTEMD])
def ok_changes_networks_while_it_runs() -> None:
    """Docker publishes the port anew at the new address, and a stranger gets the old one."""
    docker = Docker()
    docker.network("renumbered", "172.30.9.0/24")
    shop, agent = docker.publish("shop", 8609), patient_agent()
    agent.knows(8609, shop.id, "shop")
    old = docker.inspect(shop, ".NetworkSettings.Networks.bridge.IPAddress")
    docker("network", "connect", "renumbered", "shop")
    docker("network", "disconnect", "bridge", "shop")
    docker.start("stranger", web_server("stranger"))
    eventually(lambda: net.answer(80, old) == "stranger")
    keeps_serving(agent, 8609, lambda: net.answer(8609) == net.answer(8609, "172.30.9.1") == "shop")


@case(wide=[SYSTEMD])
def ok_same_id_in_two_namespaces() -> None:
    """An id is unique only within a containerd namespace. Both tasks are named after the image's digest."""
    agent, id = Agent("--interval", "2s", grace=3, forward_grace=3), secrets.token_hex(32)
    Task("web", web_server("production", 8610), "--net-host", namespace="production", id=id)
    staging = Task("web", web_server("staging", 8611), "--net-host", namespace="staging", id=id)
    eventually(lambda: (net.answer(8610), net.answer(8611)) == ("production", "staging"))
    agent.knows(8610, id)
    agent.knows(8611, id)
    staging.kill()
    eventually(lambda: not net.holders(8611))
    keeps_serving(agent, 8610, lambda: net.answer(8610) == "production")
