"""A likeness is no identity: what only resembles an init, a proxy or a container's engine."""

import os
import signal
import time

from rig import net
from rig.agent import Agent
from rig.catalog import SYSTEMD, case
from rig.engines import Docker, Podman, web_server
from rig.judge import engine_agent, is_no_leak, patient_agent
from rig.second_docker import SecondDocker
from rig.system import defer, eventually, has_exited, run, scratch, send_signal, sh, throughout

FORWARDER = """
import argparse, contextlib, socket
parser = argparse.ArgumentParser()
for name in ("--listen", "--container-ip", "--container-port"):
    parser.add_argument(name)
args = parser.parse_args()
listener = socket.create_server(("", int(args.listen)))
while True:
    with contextlib.suppress(OSError), listener.accept()[0] as client:
        with socket.create_connection((args.container_ip, args.container_port), 2) as server:
            server.sendall(client.recv(4096))
            client.sendall(server.makefile("rb").read())
"""


@case(SYSTEMD)
def ok_podman_nsenter_daemon() -> None:
    """The init serves from the host's mounts. A helper, which has the container's mounts, ends."""
    podman, agent, site = Podman(), Agent(grace=2, forward_grace=2), scratch()
    (site / "index.html").write_text("node")
    os.mkfifo(site / "done")
    script = f"(cat /job/done &); exec nsenter -t 1 -m /usr/bin/busybox httpd -f -p 8501 -h {site}"
    flags = ("--privileged", "--pid", "host", "--network", "host", "-v", f"{site}:/job")
    node = podman.start("node-agent", script, *flags)
    eventually(lambda: net.answer(8501) == "node")
    agent.knows(8501, node.id)
    helper = int(run("pgrep", "-f", "^cat /job/done").out)
    (site / "done").write_text("")
    eventually(lambda: has_exited(helper))
    is_no_leak(agent, 8501, lambda: net.answer(8501) == "node")
    assert podman.inspect(node, ".State.Running") == "true"


@case(wide=[SYSTEMD])
def ok_own_forwarder_service() -> None:
    """An administrator's service has options like docker-proxy's. Its container stops and comes back."""
    docker, agent, program = Docker(), patient_agent(), scratch() / "forward.py"
    docker.network("fixed6", "172.30.6.0/24")
    docker.start("wiki", web_server("wiki"), "--network", "fixed6", "--ip", "172.30.6.10")
    program.write_text(FORWARDER)
    options = ("--listen", 8506, "--container-ip", "172.30.6.10", "--container-port", 80)
    run("systemd-run", "--collect", "--unit", "forward", "python3", program, *options)
    defer(run, "systemctl", "stop", "forward")
    eventually(lambda: net.answer(8506) == "wiki")
    agent.stays_quiet(agent.grace + 2)
    docker("restart", "-t", 0, "wiki")
    is_no_leak(agent, 8506, lambda: net.answer(8506) == "wiki")


@case(wide=[SYSTEMD], seconds=600)
def ok_second_dockerd_stopped() -> None:
    """Both daemons say /var/lib/docker. The first has never heard of the second's container."""
    Docker()
    second, agent = SecondDocker(), engine_agent()
    tenant = second.start("tenant", web_server("tenant", 8540), "--network", "host")
    # Only after a container's first minute is an engine believed that has never listed it.
    believed = time.monotonic() + 60 + 2 * agent.forward_grace
    init = second.init_pid(tenant)
    defer(eventually, lambda: has_exited(init))
    defer(send_signal, signal.SIGKILL, init)
    eventually(lambda: net.answer(8540) == "tenant")
    agent.knows(8540, tenant.id)
    second.stop()
    throughout(lambda: not has_exited(init) and not agent.webhook.accepted, believed - time.monotonic())
    is_no_leak(agent, 8540, lambda: net.answer(8540) == "tenant")


@case(wide=[SYSTEMD])
def ok_podman_in_another_netns() -> None:
    """Root's Podman runs in a VPN's network namespace, so its port and its rules are there."""
    sh("ip netns add vpn; ip -n vpn link set lo up")
    defer(run, "ip", "netns", "del", "vpn")
    there = ("nsenter", "--net=/run/netns/vpn")
    podman = Podman(launcher=there)
    podman.network("vpnnet", "10.78.7.0/24", "--disable-dns")
    agent = engine_agent()
    podman.start("private", web_server("private"), "--network", "vpnnet", "-p", "8507:80")

    def serves() -> bool:
        return run(*there, "curl", "-sm", 5, "10.78.7.1:8507", status=None).out.strip() == "private"

    eventually(serves)
    assert not net.holders(8507)
    throughout(lambda: " broken " not in agent.log, agent.forward_grace + 5)
    is_no_leak(agent, 8507, serves)
