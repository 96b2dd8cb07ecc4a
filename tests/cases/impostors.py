"""What a user can make look like root's."""

import contextlib
import json
import os
import signal
import socket
from functools import partial
from pathlib import Path

from rig import bridged, net
from rig.agent import Agent, Cli
from rig.catalog import BARE, case
from rig.processes import Process
from rig.shaped import Shaped
from rig.system import defer, eventually, scratch, send_signal

USER = 1000


def orphan_with_proxys_options(port: int, *as_whom: str) -> None:
    """It has the port, and its options lead to an address that nothing has."""
    options = f"-proto tcp -host-ip 0.0.0.0 -host-port {port} -container-ip 10.77.0.9 -container-port 80"
    with net.listener(port) as listener:
        os.set_inheritable(listener.fileno(), True)
        argv = ["setpriv", *as_whom, "sh", "-pc", "read line < /dev/ptmx", "docker-proxy", *options.split()]
        pid = os.posix_spawnp("setsid", ["setsid", "--fork", *argv], os.environ)
    os.waitpid(pid, 0)
    (holder,) = eventually(lambda: net.held_by(port, "sh"))
    defer(send_signal, signal.SIGKILL, holder)


@case(BARE)
def a_users_process_is_no_proxy_of_roots_though_it_is_setuid() -> None:
    bridged.bridge()
    orphan_with_proxys_options(8520, f"--ruid={USER}")
    orphan_with_proxys_options(8521)
    leak = Cli().only_leak()
    assert (leak["kind"], leak["port"]) == ("orphaned_proxy", 8521)


def engine(container: Shaped, name: str, user: int) -> Path:
    """A socket of root's, on which `user` listens and says that the container runs under this name."""
    path = scratch() / "docker.sock"
    body = json.dumps([{"Id": container.id, "State": "running", "Names": [f"/{name}"]}])

    def answer() -> None:
        with server.accept()[0] as client, contextlib.suppress(OSError):
            client.recv(4096)
            client.sendall(f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        Process(partial(os.setuid, user), server.listen, keep=[server.fileno()], idle=answer)
    return path


@case(BARE)
def a_socket_that_a_user_serves_does_not_speak_for_roots_containers() -> None:
    by_user, by_root = Shaped(), Shaped()
    by_user.start(lambda: net.listener(8522))
    by_root.start(lambda: net.listener(8523))
    sockets = engine(by_user, "forged", USER), engine(by_root, "real", 0)
    agent = Agent(*(f"--engine=docker={path}" for path in sockets))
    agent.knows(8523, by_root.id, "real")
    assert [claim["owner"]["name"] for claim in agent.claims(8522)] == [None]
