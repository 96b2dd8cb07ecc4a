"""Passing a socket out of a container, over a Unix socket."""

import socket

from rig.engines import HOST_PROGRAMS, Container, Engine
from rig.system import eventually, scratch

OFFER = """
import signal, socket, sys
made = socket.socket()
made.bind(("", int(sys.argv[1])))
if sys.argv[2] == "True":
    made.listen()
peer, _ = socket.create_server("/shared/pass", family=socket.AF_UNIX).accept()
socket.send_fds(peer, [b"."], [made.fileno()])
signal.pause()
"""

SERVE = """
import socket, sys
peer = socket.socket(socket.AF_UNIX)
peer.connect("/shared/pass")
_, (descriptor,), *_ = socket.recv_fds(peer, 1, 1)
server = socket.socket(fileno=descriptor)
while True:
    with server.accept()[0] as client:
        client.recv(4096)
        client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + sys.argv[1].encode())
"""


class Handover:
    def __init__(self) -> None:
        self._shared = scratch()

    def offer(self, engine: Engine, name: str, port: int, listen: bool = True) -> Container:
        """Starts a container that binds `port` and gives the socket to whoever asks first."""
        container = self._start(engine, name, OFFER, f"{port} {listen}")
        eventually((self._shared / "pass").exists)
        return container

    def take(self) -> list[int]:
        """Receives the socket in the calling process."""
        with socket.socket(socket.AF_UNIX) as peer:
            eventually(lambda: peer.connect_ex(str(self._shared / "pass")) == 0)
            return socket.recv_fds(peer, 1, 1)[1]

    def serve(self, engine: Engine, name: str) -> Container:
        """Starts a container that receives the socket and answers on it with its name."""
        return self._start(engine, name, SERVE, name)

    def _start(self, engine: Engine, name: str, program: str, arguments: str) -> Container:
        (self._shared / f"{name}.py").write_text(program)
        flags = ("--network", "host", "-v", f"{self._shared}:/shared", *HOST_PROGRAMS)
        return engine.start(name, f"exec python3 /shared/{name}.py {arguments}", *flags)
