"""Healthy states of Docker that look like leaks. A false alarm is worse than a late one."""

import os
import signal
import socket
from pathlib import Path

from rig import alarmist, net
from rig.agent import Agent
from rig.catalog import OTHER_HOSTS, SYSTEMD, case
from rig.engines import Docker, web_server
from rig.handover import Handover
from rig.judge import is_no_leak, patient_agent
from rig.processes import Process
from rig.system import Background, defer, eventually, has_exited, run, send_signal, succeeds


@case(wide=(SYSTEMD, *OTHER_HOSTS))
def ok_docker_restart() -> None:
    """Each restart is a new owner under the same id, which takes the port again."""
    docker, agent = Docker(), patient_agent()
    steady = docker.publish("steady", 8090)
    agent.knows(8090, steady.id, "steady")
    for _ in range(3):
        init = docker.init_pid(steady)
        docker("restart", "-t", "0", "steady")
        assert has_exited(init)
    is_no_leak(agent, 8090, lambda: net.answer(8090) == "steady")
    agent.knows(8090, steady.id, "steady")


@case(wide=[SYSTEMD])
def ok_docker_paused_and_slow() -> None:
    """One container answers nothing, and one ignores SIGTERM for longer than the grace. Neither is dead."""
    docker, agent = Docker(), patient_agent()
    frozen, stubborn = docker.publish("frozen", 8112), docker.publish("stubborn", 8113)
    docker("pause", "frozen")
    assert docker.inspect(frozen, ".State.Status") == "paused"
    docker("stop", "-t", int(agent.grace) + 3, "stubborn")
    assert docker.inspect(stubborn, ".State.ExitCode") == "137"
    is_no_leak(agent, 8112, lambda: net.held_by(8112, "docker-proxy") and not net.holders(8113))
    agent.knows(8112, frozen.id, "frozen")


def mean_seconds_to_release(agent: Agent) -> float:
    metrics, released = agent.metrics(), "portleak_port_release_seconds"
    return metrics.total(f"{released}_sum") / metrics.total(f"{released}_count")


def tear_down_at_once(agent: Agent, count: int) -> None:
    docker, ports = Docker(), range(8121, 8121 + count)
    workers = [docker.publish(f"worker{port}", port) for port in ports]
    agent.knows(ports[-1], workers[-1].id)
    assert all(net.held_by(port, "docker-proxy") for port in ports)
    alarmist.spares(agent, ports[-1], lambda: all(net.answer(port) == f"worker{port}" for port in ports))
    assert all(net.dnat_rules(port) for port in ports)
    docker.remove(*workers)
    assert not any(map(net.holders, ports))
    agent.stays_quiet(seconds=3)
    assert agent.metric("portleak_port_release_seconds_count") > 0


@case(wide=(SYSTEMD,))
def ok_mass_teardown() -> None:
    tear_down_at_once(patient_agent(), 3)


@case(wide=[SYSTEMD], seconds=900)
def ok_slow_teardown_of_many() -> None:
    """Docker frees ports one container at a time, so the last ones outlive their owners' grace."""
    agent = Agent(grace=10, forward_grace=60)
    tear_down_at_once(agent, 14)
    print("mean seconds to release:", mean_seconds_to_release(agent))


def hog_the_cpu(weight: int) -> list[Background]:
    """Gives each CPU a busy loop. A service's weight is 100."""
    in_a_scope = ("systemd-run", "--scope", "--quiet", f"--property=CPUWeight={weight}")
    return [Background(*in_a_scope, "sh", "-c", "while :; do :; done") for _ in os.sched_getaffinity(0)]


@case(wide=[SYSTEMD], seconds=900)
def ok_eight_at_once_on_a_slow_node() -> None:
    """The node is made slower until a port outlives the grace on average. Docker is at work all that time."""
    agent, docker, ports = patient_agent(), Docker(), range(8121, 8129)
    for weight in (200, 500, 1500, 4000, 10000):
        workers = [docker.publish(f"worker{port}", port) for port in ports]
        agent.knows(ports[-1], workers[-1].id)
        alarmist.spares(agent, ports[-1], lambda: all(net.answer(port) == f"worker{port}" for port in ports))
        hogs = hog_the_cpu(weight)
        removal = Background("docker", "rm", "-f", *(worker.name for worker in workers))
        assert removal.process.wait(400) == 0
        for hog in hogs:
            hog.kill()
        eventually(lambda: not any(map(net.holders, ports)))
        agent.stays_quiet(seconds=3)
        mean = mean_seconds_to_release(agent)
        print(f"mean seconds to release, against a weight of {weight}:", mean)
        if mean > agent.grace:
            return
    raise AssertionError("the node was not slow enough to show anything")


@case(wide=[SYSTEMD], seconds=900)
def ok_starts_and_stops_under_load() -> None:
    docker, agent = Docker(), Agent(grace=5, forward_grace=5)
    hog_the_cpu(300)
    for turn in range(3):
        container = docker.publish(f"turn{turn}", 8140)
        agent.knows(8140, container.id)
        alarmist.spares(agent, 8140, lambda: net.answer(8140))
        docker.remove(container)
    agent.stays_quiet(seconds=3)


@case(SYSTEMD, wide=OTHER_HOSTS)
def ok_vm_outlives_manager() -> None:
    """libvirt in a container moves each machine out of the container's cgroups, and is then replaced."""
    docker, agent = Docker(), Agent(grace=2, forward_grace=2)
    script = f"({web_server('console', 8233)}) > /dev/null 2>&1 & exec sleep 1d"
    libvirt = docker.start("libvirt", script, "--network", "host", "--pid", "host")
    (machine,) = eventually(lambda: net.held_by(8233, "httpd"))
    agent.knows(8233, libvirt.id)
    for hierarchy in run("findmnt", "-rn", "-t", "cgroup,cgroup2", "-o", "TARGET").out.split():
        # A new cpuset has no CPUs, and so takes no process.
        cgroup = Path(hierarchy, "" if "cpuset" in hierarchy else "machine/qemu-1-instance.libvirt-qemu")
        cgroup.mkdir(parents=True, exist_ok=True)
        (cgroup / "cgroup.procs").write_text(str(machine))
    defer(send_signal, signal.SIGKILL, machine)
    docker.remove(libvirt)
    is_no_leak(agent, 8233, lambda: net.answer(8233) == "console")


@case(SYSTEMD)
def ok_socket_handed_over() -> None:
    """The socket was made in a dead container, but its successor serves on it."""
    docker, agent, handover = Docker(), Agent(grace=2, forward_grace=2), Handover()
    blue = handover.offer(docker, "blue", 8110)
    agent.knows(8110, blue.id, "blue")
    handover.serve(docker, "green")
    eventually(lambda: net.answer(8110) == "green")
    docker.remove(blue)
    is_no_leak(agent, 8110, lambda: net.answer(8110) == "green")


@case(SYSTEMD)
def ok_host_sockets() -> None:
    """TIME_WAIT on a dead container's port, a source port, a daemon whose parent bound, a kernel socket."""
    docker, agent = Docker(), Agent(grace=2, forward_grace=2)
    brief = docker.start("brief", web_server("brief", 8114), "--network", "host")
    agent.knows(8114, brief.id, "brief")

    run("ip", "link", "add", "overlay0", "up", "type", "vxlan", "id", 17, "dstport", 8117)
    defer(run, "ip", "link", "del", "overlay0")
    with net.listener(8116) as listener:
        Process(os.setsid, keep=[listener.fileno()])
    Background("socat", "-u", "TCP:127.0.0.1:8116,sourceport=8115,reuseaddr", "-")
    eventually(lambda: run("ss", "-Htn", "state", "established", "sport = :8115").out)
    with socket.create_connection(("127.0.0.1", 8114)) as client:
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        while client.recv(4096):  # TIME_WAIT falls to the side that closes first
            pass
    docker.remove(brief)

    is_no_leak(agent, 8114, lambda: run("ss", "-Htn", "state", "time-wait", "sport = :8114").out)
    assert [claim["state"] for claim in agent.claims(8116)] == ["healthy"]
    assert run("ss", "-Huln", "sport = :8117").out and not net.holders(8117)
    assert {claim["state"] for claim in agent.claims(8117)} == {"healthy"}
    assert run("ss", "-Htn", "state", "established", "sport = :8115").out
    assert not agent.claims(8115)


@case(SYSTEMD)
def ok_live_restore() -> None:
    """dockerd is stopped, as for an upgrade. No engine vouches for the rule, but its container lives."""
    docker = Docker({"live-restore": True})
    durable, agent = docker.publish("durable", 8111), Agent(grace=2, forward_grace=3)
    agent.knows(8111, durable.id, "durable")
    # With docker.socket still listening, a careless question would start the daemon again.
    run("systemctl", "stop", "docker.service")
    assert any("--dport 8111" in rule for rule in net.nat_rules("DOCKER"))
    is_no_leak(agent, 8111, lambda: net.answer(8111, "172.17.0.1") == "durable")
    assert not succeeds("pgrep", "-x", "dockerd")
    agent.stop()
    docker.service("start")
