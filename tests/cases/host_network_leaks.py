"""Sockets that a Docker container on the host's network made, and that outlive it."""

import shutil
import signal
import socket
from pathlib import Path

from rig import net
from rig.agent import Cli, holders_of
from rig.catalog import OTHER_HOSTS, SYSTEMD, case
from rig.engines import Docker, web_server
from rig.handover import Handover
from rig.judge import Leak, socket_agent
from rig.processes import Process, rename
from rig.system import defer, eventually, has_exited, run, send_signal, sh


@case(wide=(SYSTEMD, *OTHER_HOSTS))
def process_escapes() -> None:
    """The listener is moved out of the container's cgroup, so Docker misses it."""
    docker, agent = Docker(), socket_agent()
    script = f"({web_server('exporter', 8105)}) > /dev/null 2>&1 & exec sleep 1d"
    exporter = docker.start("exporter", script, "--network", "host", "--pid", "host")
    (server,) = eventually(lambda: net.held_by(8105, "httpd"))
    defer(send_signal, signal.SIGKILL, server)
    agent.knows(8105, exporter.id, "exporter")
    for hierarchy in run("findmnt", "-rn", "-t", "cgroup,cgroup2", "-o", "TARGET").out.split():
        Path(hierarchy, "cgroup.procs").write_text(str(server))
    docker.remove(exporter)

    leak = Leak(agent, "surviving_process", 8105, exporter, lambda: net.held_by(8105, "httpd"))
    leak.is_found(cold="owner")
    leak.is_reclaimed()
    assert has_exited(server)


def socket_outlives(name: str, port: int, listen: bool) -> tuple[Leak, Process]:
    """A container passes a socket to a process of the host, and is removed."""
    docker, agent = Docker(), socket_agent()
    handover = Handover()
    container = handover.offer(docker, name, port, listen)
    keeper = Process(lambda: rename(b"keeper"), handover.take)
    agent.knows(port, container.id, name)
    docker.remove(container)
    return Leak(agent, "inherited_socket", port, container, lambda: net.is_taken(port)), keeper


@case(SYSTEMD, wide=OTHER_HOSTS[2:])
def socket_passed_to_host() -> None:
    leak, keeper = socket_outlives("gateway", 8106, listen=True)
    assert net.holders(8106) == {keeper.pid: "keeper"}
    found = leak.is_found(cold="owner")
    assert holders_of(found) == {keeper.pid: "keeper"}
    assert "keeper" in str(leak.is_not_reclaimed())
    keeper.kill()
    leak.clears()


@case(SYSTEMD, wide=OTHER_HOSTS[2:])
def socket_bound_only() -> None:
    """The socket never listened, so every bind fails while `ss` and `netstat` show nothing."""
    leak, keeper = socket_outlives("standby", 8107, listen=False)
    assert ":8107 " not in run("ss", "-Htuln").out + run("netstat", "-tuan").out
    leak.is_found(cold="owner")
    leak.is_not_reclaimed()
    keeper.kill()
    leak.clears()
    socket.create_server(("", 8107)).close()


@case(wide=(SYSTEMD, *OTHER_HOSTS))
def forgotten_under_its_shim() -> None:
    """Docker has lost the container's record, and the container goes on running."""
    docker = Docker()
    old = docker.start("lb-old", web_server("lb-old", 8425), "--network", "host")
    eventually(lambda: net.answer(8425) == "lb-old")
    ctr = f"ctr --address {containerd_of(docker.init_pid(old))} -n moby"
    defer(sh, f"{ctr} tasks rm -f {old.id}; {ctr} containers rm {old.id}", status=None)
    daemon = docker.daemon_pid
    send_signal(signal.SIGSTOP, daemon)
    shutil.rmtree(f"/var/lib/docker/containers/{old.id}")
    send_signal(signal.SIGKILL, daemon)
    eventually(lambda: docker.daemon_pid != daemon, 120)
    run("systemctl", "start", "docker")
    docker.forget(old)
    assert docker("inspect", old.id, status=1) and net.answer(8425) == "lb-old"

    leak = Cli().only_leak()
    assert (leak["kind"], leak["port"], leak["owner"]["id"]) == ("surviving_process", 8425, old.id)


def containerd_of(init: int) -> str:
    shim = run("ps", "-o", "ppid=", init).out.strip()
    arguments = Path(f"/proc/{shim}/cmdline").read_text().split("\0")
    return arguments[arguments.index("-address") + 1]
