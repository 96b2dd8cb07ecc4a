"""Real gVisor under Docker. Its network stack is in user space, so no interface has its address."""

import signal

from rig import net
from rig.catalog import Guest, case
from rig.engines import Container, Docker
from rig.judge import Leak, engine_agent, socket_agent
from rig.living import is_healthy
from rig.system import defer, eventually, run, send_signal, succeeds

# On Linux 6.12 Debian's runsc takes every network namespace for the host's, and refuses to start.
GVISOR = Guest("6.1", extra="runsc")
CONFIG = {"live-restore": True, "runtimes": {"runsc": {"path": "/usr/bin/runsc"}}}


def publish_sandbox(docker: Docker, name: str, port: int) -> Container:
    sandbox = docker.publish(name, port, "--runtime", "runsc")
    namespace = docker.inspect(sandbox, ".NetworkSettings.SandboxKey")
    (interface,) = run("nsenter", f"--net={namespace}", "ip", "-json", "address", "show", "eth0").json
    assert not [address for address in interface["addr_info"] if address["family"] == "inet"]
    return sandbox


@case(wide=[GVISOR], seconds=600)
def ok_gvisor_sandbox() -> None:
    """Only dockerd can say that the address is the sandbox's, and then it hangs."""
    docker = Docker(CONFIG)
    sandbox = publish_sandbox(docker, "sandbox", 8310)
    agent = engine_agent()

    def serves() -> bool:
        return net.answer(8310) == "sandbox" and bool(net.held_by(8310, "docker-proxy"))

    agent.knows(8310, sandbox.id, "sandbox")
    is_healthy(agent, 8310, serves)
    docker.freeze()
    eventually(lambda: "docker" in agent.metrics().sources_down())
    is_healthy(agent, 8310, serves)


@case(wide=[GVISOR], seconds=600)
def ok_gvisor_without_dockerd() -> None:
    """Under live-restore the proxies end with dockerd, and the rule alone carries the traffic."""
    docker = Docker(CONFIG)
    sandbox = publish_sandbox(docker, "sandbox", 8311)
    agent = engine_agent()
    agent.knows(8311, sandbox.id, "sandbox")
    gateway = docker.inspect(sandbox, ".NetworkSettings.Networks.bridge.Gateway")
    docker.service("stop")
    defer(docker.service, "start")
    is_healthy(agent, 8311, lambda: net.answer(8311, gateway) == "sandbox" and not net.holders(8311))
    assert not succeeds("systemctl", "is-active", "docker")


@case(wide=[GVISOR], seconds=600)
def gvisor_proxy_orphaned() -> None:
    """The sandbox dies while dockerd hangs. Its namespace stays, with no address, just as in life."""
    docker, agent = Docker(CONFIG), socket_agent()
    sandbox = publish_sandbox(docker, "sandbox", 8312)
    agent.knows(8312, sandbox.id, "sandbox")
    init = docker.init_pid(sandbox)
    docker.freeze()
    send_signal(signal.SIGKILL, init)

    leak = Leak(agent, "orphaned_proxy", 8312, sandbox, lambda: net.held_by(8312, "docker-proxy"))
    leak.is_found()
    leak.is_reclaimed()
