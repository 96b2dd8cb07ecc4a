"""Containers that are restarted at the same address, where the rule that leads to it goes on working."""

import socket

from rig import gates, net
from rig.catalog import SYSTEMD, case
from rig.engines import HOST_PROGRAMS, Docker, web_server
from rig.gates import Gate
from rig.judge import is_no_leak, patient_agent
from rig.system import defer, eventually, has_exited, run, scratch

MACHINE = r"""
import fcntl, os, socket, struct
tap = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(tap, 0x400454CA, struct.pack("16sH", b"tap0", 0x1002))  # TUNSETIFF: a tap, with no header
os.system("ip link set tap0 master br0; ip link set tap0 up")
mac, ip = bytes.fromhex("525400000001"), socket.inet_aton("172.30.24.10")
while True:
    got = os.read(tap, 2000)
    if got[12:14] == b"\x08\x06" and got[21] == 1 and got[38:42] == ip:  # ARP
        os.write(tap, got[6:12] + mac + got[12:21] + b"\x02" + mac + ip + got[22:32])
    elif got[12:14] == b"\x08\x00" and got[23] == 17 and got[30:34] == ip:  # UDP, which is echoed
        udp = got[36:38] + got[34:36] + got[38:40] + b"\0\0" + got[42:]
        os.write(tap, got[6:12] + mac + got[12:26] + ip + got[26:30] + udp)
"""


def echoes(host: str, port: int) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(5)
        client.sendto(b"ping", (host, port))
        return client.recv(16) == b"ping"


@case(wide=[SYSTEMD])
def ok_vm_has_containers_address() -> None:
    """As under KubeVirt, the address goes to a machine on a tap, and the container keeps a link-local one."""
    docker, agent, program = Docker(), patient_agent(), scratch() / "machine.py"
    program.write_text(MACHINE)
    run("modprobe", "tun")
    docker.network("net24", "172.30.24.0/24")
    script = """
        ip address flush dev eth0; ip link add br0 type bridge; ip address add 169.254.75.10/32 dev br0
        ip link set eth0 master br0; ip link set br0 up; exec /usr/bin/python3 /machine.py"""
    network = ("--network", "net24", "--ip", "172.30.24.10", "-p", "8524:7/udp")
    devices = ("--cap-add", "NET_ADMIN", "--device", "/dev/net/tun")
    docker.start("vm", script, *network, *devices, "-v", f"{program}:/machine.py", *HOST_PROGRAMS)
    defer(run, "conntrack", "-D", "-p", "udp", "--dport", 8524, status=None)
    eventually(lambda: echoes("172.30.24.1", 8524))
    agent.stays_quiet(agent.grace + 2)
    paths = agent.json("why", "172.30.24.1:8524/udp", "--from", "host")["paths"]
    assert [path["outcome"] for path in paths] == ["unknown"], paths
    docker("restart", "-t", 0, "vm")
    is_no_leak(agent, 8524, lambda: echoes("172.30.24.1", 8524) and net.held_by(8524, "docker-proxy"), "udp")


@case(wide=[SYSTEMD])
def ok_admin_rule_in_docker_chain_restart() -> None:
    """The well-known way to publish one more port of a running container."""
    docker, agent = Docker(), patient_agent()
    docker.network("fixed5", "172.30.5.0/24")
    docker.start("shop", web_server("shop"), "--network", "fixed5", "--ip", "172.30.5.10")
    rule = ("DOCKER", "-p", "tcp", "--dport", 8505, "-j", "DNAT", "--to-destination", "172.30.5.10:80")
    run("iptables", "-t", "nat", "-A", *rule)
    defer(run, "iptables", "-t", "nat", "-D", *rule)
    eventually(lambda: net.answer(8505, "172.30.5.1") == "shop")
    agent.stays_quiet(agent.grace + 2)
    docker("restart", "-t", 0, "shop")
    is_no_leak(agent, 8505, lambda: net.answer(8505, "172.30.5.1") == "shop", needs_history=True)


@case(wide=[SYSTEMD])
def ok_docker_sidecar_parent_restarts() -> None:
    """Between the parent's death and the removal of its rule, only the sidecar has the address.
    The teardown is held there for one look, so that luck plays no part."""
    gate = Gate()
    flags = gate.in_runtime("delete")
    docker, agent = Docker(gates.WITH_RUNTIME), patient_agent()
    parent = docker.publish("parent", 8515, *flags)
    agent.knows(8515, parent.id, "parent")
    sidecar = docker.start("sidecar", "exec sleep 1d", "--network", "container:parent")
    init = docker.init_pid(parent)
    agent.stays_quiet(seconds=3)
    with gate.holds(docker, "restart", "-t", 0, "parent"):
        assert has_exited(init) and net.dnat_rules(8515)
        evidence = [claim["evidence"] for claim in agent.claims(8515)]
    assert evidence and not any("now belongs to" in line for line in evidence), evidence

    def serves() -> bool:
        return net.answer(8515, "172.17.0.1") == "parent"

    is_no_leak(agent, 8515, serves)
    docker.remove(sidecar)
    agent.stays_quiet(seconds=3)
    assert serves()
    agent.knows(8515, parent.id, "parent")
