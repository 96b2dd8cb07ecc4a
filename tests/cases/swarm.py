"""Real Swarm. A service's port leads into the ingress namespace, which forwards and has no process."""

import os
import signal
from pathlib import Path

from rig import net
from rig.agent import Cli
from rig.catalog import OTHER_HOSTS, SYSTEMD, case
from rig.engines import Container, Docker, web_server
from rig.judge import engine_agent, patient_agent
from rig.living import is_healthy
from rig.system import defer, eventually, run, send_signal, succeeds

INGRESS = Path("/run/docker/netns/ingress_sbox")


class Service:
    """A swarm of one node, with a web server that is published through the ingress mesh."""

    def __init__(self, name: str, port: int):
        self.docker, self.name, self.port = Docker(), name, port
        self.docker("swarm", "init", "--advertise-addr", "127.0.0.1", "--listen-addr", "127.0.0.1")
        defer(self._leave)
        flags = ("-d", "--no-resolve-image", "--stop-grace-period", "1s", "--name", name, "-p", f"{port}:80")
        self.docker("service", "create", *flags, "busybox", "sh", "-c", web_server(name))
        eventually(self.serves_through_ingress, 180)

    def tasks(self) -> list[Container]:
        ids = self.docker("ps", "-q", "--filter", f"label=com.docker.swarm.service.name={self.name}").out
        return [Container(id, self.name) for id in ids.split()]

    def serves_through_ingress(self) -> bool:
        in_use = run("ps", "-eo", "netns=").out.split()
        assert str(os.stat("/proc/1/ns/net").st_ino) in in_use and str(INGRESS.stat().st_ino) not in in_use
        forwarded = any(f"--dport {self.port} -j DNAT" in rule for rule in net.nat_rules())
        return forwarded and bool(net.held_by(self.port, "docker")) and net.answer(self.port) == self.name

    def _leave(self) -> None:
        self.docker("swarm", "leave", "--force")
        eventually(lambda: succeeds("docker", "network", "rm", "docker_gwbridge"))


@case(wide=[SYSTEMD, *OTHER_HOSTS], seconds=600)
def ok_swarm_service() -> None:
    service, agent = Service("mesh", 8320), engine_agent()
    is_healthy(agent, 8320, service.serves_through_ingress)


@case(wide=[SYSTEMD], seconds=900)
def ok_swarm_tasks_come_and_go() -> None:
    """The port is the service's. A task is killed and replaced, and then there is none at all."""
    service, agent = Service("mesh", 8321), patient_agent()
    eventually(lambda: agent.claims(8321))
    (first,) = service.tasks()
    send_signal(signal.SIGKILL, service.docker.init_pid(first))
    eventually(lambda: service.tasks() not in ([], [first]), 180)
    is_healthy(agent, 8321, service.serves_through_ingress)

    service.docker("service", "scale", "-d", "mesh=0")
    eventually(lambda: not service.tasks() and net.answer(8321) is None, 180)
    assert INGRESS.exists()
    agent.stays_quiet()
    assert Cli().finds_nothing()
