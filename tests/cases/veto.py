"""What stops `reclaim` after the ledger has called something a leak."""

import fcntl
import os
import signal
import socket
import struct
import time
from functools import partial

from rig import bridged, net
from rig.agent import Agent
from rig.bridged import HOST, Bridged
from rig.catalog import BARE, OTHER_KERNELS, case
from rig.judge import reclaim_refuses
from rig.processes import Process
from rig.shaped import Leaky
from rig.system import defer, eventually, has_exited, run, send_signal, sh

CONFINED = ("setpriv", "--bounding-set=-sys_admin,-net_raw")
"""As the chart and the unit run it."""
TUNSETIFF, TAP_WITHOUT_INFO = 0x400454CA, 0x1002


def keep_network(container: Bridged) -> int:
    network = os.open(f"/proc/{container.pid}/ns/net", os.O_RDONLY)
    defer(os.close, network)
    return network


def socket_in(network: int, kind: socket.SocketKind, port: int) -> socket.socket:
    with open("/proc/thread-self/ns/net") as home:
        os.setns(network)
        made = socket.socket(socket.AF_INET, kind)
        os.setns(home.fileno())
    made.bind(("0.0.0.0", port))
    return made


def is_vetoed(agent: Agent, port: str, words: str) -> None:
    """`reclaim` names the sign and changes nothing, and the agent logs and counts that."""
    rules, before = bridged.ruleset(), agent.metric("portleak_reclaim_vetoes_total", sign="answers")
    (refused,) = run(*CONFINED, *agent.argv("reclaim", port, "--yes", "-o", "json"), status=1).json["ports"]
    assert refused["sign"] == "answers" and words in refused["refusal"]["reason"], refused
    assert bridged.ruleset() == rules
    eventually(lambda: agent.metric("portleak_reclaim_vetoes_total", sign="answers") == before + 1)
    eventually(lambda: words in agent.log)
    assert words in (agent.state_dir / "reclaim.log").read_text()


def is_freed(agent: Agent, port: str) -> None:
    assert run(*CONFINED, *agent.argv("reclaim", port, "--yes", "-o", "json")).json["outcome"] == "done"


@case(BARE, wide=OTHER_KERNELS)
def a_target_that_serves_keeps_its_rule() -> None:
    """A process of the host's serves in a dead container's network. Once it has gone, only resets come."""
    bridged.bridge()
    agent, dead = Agent("--interval", "1s"), Bridged(2)
    network = keep_network(dead)
    bridged.portmap_nftables(dead, 8500)
    bridged.netavark_iptables_range(dead, range(8502, 8504), 10, "udp")
    for port in (8500, 8502):
        agent.knows(port, dead.id)
    dead.remove()
    for port in (8500, 8502):
        agent.webhook.wait_for("firing", port)

    with socket_in(network, socket.SOCK_STREAM, 80) as listener:
        listener.listen()
        is_vetoed(agent, "8500", "accepts a connection")
    is_freed(agent, "8500")

    with socket_in(network, socket.SOCK_DGRAM, 8512) as echo:

        def ask_and_answer() -> None:
            with socket.socket(type=socket.SOCK_DGRAM) as client:
                client.sendto(b".", (HOST, 8502))
                echo.sendto(*echo.recvfrom(1))
            time.sleep(0.2)

        talk = Process(keep=[echo.fileno()], idle=ask_and_answer)
    is_vetoed(agent, "8502/udp", "get new replies")
    talk.kill()
    is_freed(agent, "8502/udp")


def answer_arp(tap: int, address: str) -> None:
    frame, own, mac = os.read(tap, 2048), socket.inet_aton(address), b"\x52\x54\0\0\0\1"
    if frame[12:14] == b"\x08\x06" and frame[38:42] == own:
        os.write(tap, frame[6:12] + mac + frame[12:20] + b"\0\2" + mac + own + frame[22:32])


@case(BARE, wide=OTHER_KERNELS)
def a_machine_that_only_answers_neighbour_probes_keeps_the_rule() -> None:
    """It has got a dead container's address, and its firewall drops all else."""
    bridged.bridge()
    agent, dead = Agent("--interval", "1s"), Bridged(2)
    bridged.nerdctl(dead, 8505)
    agent.knows(8505, dead.id)
    assert dead.answers(8505)
    dead.remove()
    agent.webhook.wait_for("firing", 8505)

    run("modprobe", "tun")
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", b"tap77", TAP_WITHOUT_INFO))
    sh("ip link set tap77 up master br77")
    machine = Process(keep=[tap], idle=partial(answer_arp, tap, dead.address))
    os.close(tap)
    is_vetoed(agent, "8505", "answers a neighbour probe")
    # The kernel still remembers that reply.
    machine.kill()
    is_freed(agent, "8505")


@case(BARE)
def an_agent_that_cannot_be_asked_is_not_overruled() -> None:
    """It is hung, or it is another version. Either way its settings may protect the port."""
    agent, protected = Agent("--ignore-port", 8510), Leaky(8510)
    protected.die()
    send_signal(signal.SIGSTOP, agent.process.pid)
    defer(send_signal, signal.SIGCONT, agent.process.pid)
    assert "does not answer" in reclaim_refuses(agent, 8510)["reason"]
    agent.crash()

    def hold_the_directory() -> None:
        fcntl.flock(os.open(agent.state_dir, os.O_RDONLY), fcntl.LOCK_EX)

    def refuse_as_another_version() -> None:
        with control.accept()[0] as client:
            client.recv(4096)
            client.sendall(b'{"refused": "it is version 0.2.0"}\n')

    (agent.state_dir / "control.sock").unlink()
    Process(hold_the_directory)
    assert "settings" in agent.text("reclaim", "--all", "--yes", status=1).out
    with socket.create_server(str(agent.state_dir / "control.sock"), family=socket.AF_UNIX) as control:
        Process(keep=[control.fileno()], idle=refuse_as_another_version)
    assert "version 0.2.0" in reclaim_refuses(agent, 8510)["reason"]
    remedy = agent.only_leak()["remedy"]
    assert not remedy["reclaimable"] and not remedy["by_hand"]
    assert not has_exited(protected.server.pid) and net.holders(8510)
