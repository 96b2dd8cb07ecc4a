"""Real clients, inside and outside, as the judge of what `why` predicts."""

import contextlib
import errno
import itertools
import os
import select
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rig.agent import Cli
from rig.system import Json, defer, eventually, sh

WAN, WAN6 = "198.51.100.1", "2001:db8:1::1"
"""The host's addresses on the link that leads outside."""
NEIGHBOUR, OTHER_NEIGHBOUR = "198.51.100.2", "198.51.100.3"
STRANGER, STRANGER6 = "11.22.33.44", "2a00:11:22::44"
"""The addresses that `why` gives a client outside."""
OUTSIDE = "/run/netns/outside"
HOST = "/proc/1/ns/net"
QUIET = (
    "net.ipv4.icmp_ratelimit=0 net.ipv4.icmp_ratemask=0 net.ipv6.icmp.ratelimit=0 "
    "net.ipv4.conf.all.accept_redirects=0 net.ipv6.conf.all.accept_redirects=0"
)
"""Without these, some of a burst of refusals would look like drops."""

_ports = itertools.cycle(range(33000, 60000))


def plug_in_outside(is_default: bool = True) -> None:
    """A namespace that stands for every other machine, behind the host's default routes."""
    sh(f"""
        ip netns add outside
        ip link add wan0 address 02:00:00:00:51:01 up type veth \
            peer eth0 address 02:00:00:00:51:02 netns outside
        ip -batch - <<< 'address add {WAN}/24 dev wan0
            address add {WAN6}/64 dev wan0 nodad
            neighbour add {NEIGHBOUR} lladdr 02:00:00:00:51:02 dev wan0
            neighbour add 2001:db8:1::2 lladdr 02:00:00:00:51:02 dev wan0'
        ip -n outside -batch - <<< 'link set eth0 up
            link set lo up
            address add {NEIGHBOUR}/24 dev eth0
            address add {OTHER_NEIGHBOUR}/24 dev eth0
            address add {STRANGER}/32 dev eth0
            address add 2001:db8:1::2/64 dev eth0 nodad
            address add {STRANGER6}/128 dev eth0 nodad
            neighbour add {WAN} lladdr 02:00:00:00:51:01 dev eth0
            neighbour add {WAN6} lladdr 02:00:00:00:51:01 dev eth0
            route add default via {WAN}
            route add default via {WAN6}'
        sysctl -qw {QUIET}
    """)
    defer(sh, "ip link del wan0; ip netns del outside")
    if is_default:
        sh(f"ip route add default via {NEIGHBOUR}; ip route add default via 2001:db8:1::2")


@contextlib.contextmanager
def inside(namespace: str) -> Iterator[None]:
    """A socket stays in the namespace that it was made in."""
    with open("/proc/thread-self/ns/net") as own, open(namespace) as other:
        os.setns(other)
        try:
            yield
        finally:
            os.setns(own)


class Client:
    """One attempt, from a port of its own, that does not block."""

    def __init__(self, namespace: str, source: str | None, protocol: str, to: str, port: int):
        self.is_tcp = protocol == "tcp"
        self.outcome = "dropped"
        kind = socket.SOCK_STREAM if self.is_tcp else socket.SOCK_DGRAM
        with inside(namespace):
            self.socket = socket.socket(socket.AF_INET6 if ":" in to else socket.AF_INET, kind)
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.port = next(port for port in _ports if self._binds(source or "", port))
        try:
            self.socket.connect((to, port))
            if not self.is_tcp:
                self.socket.send(b"hello")
        except BlockingIOError:
            pass
        except OSError:
            self.outcome = "refused"

    def _binds(self, address: str, port: int) -> bool:
        """The kernel gives the same ports to other connections, which linger in TIME_WAIT."""
        try:
            self.socket.bind((address, port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        return True

    def is_connected(self) -> bool:
        try:
            return bool(self.socket.getpeername())
        except OSError:
            return False

    def notice_errors(self) -> None:
        """An ICMP error does not end a connection that stands."""
        error = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        is_final = not self.is_tcp or not self.is_connected() or error == errno.ECONNRESET
        if error and is_final and self.outcome == "dropped":
            self.outcome = "refused"


def dial(namespace: str, source: str | None, protocol: str, to: str, port: int, seconds: float) -> str:
    """What a client gets of a web server or an echo. It is served only once the server has said something."""
    client = Client(namespace, source, protocol, to, port)
    deadline = time.monotonic() + seconds
    has_asked = not client.is_tcp
    with client.socket as end:
        while client.outcome == "dropped" and (left := deadline - time.monotonic()) > 0:
            readable, writable, _ = select.select([end], [] if has_asked else [end], [], left)
            try:
                if readable:
                    return "served" if end.recv(100) else "refused"
                if writable:
                    has_asked = bool(end.send(b"GET / HTTP/1.0\r\n\r\n"))
            except OSError:
                return "refused"
    return client.outcome


@dataclass
class Asker:
    """Asks `why` for one client, and holds the answer against that client."""

    cli: Cli
    port: int
    client: str = NEIGHBOUR
    """An address outside, `outside`, `host`, or a container's name with its `namespace`."""
    to: str = WAN
    protocol: str = "tcp"
    namespace: str | None = None

    def gets(self, seconds: float = 5) -> str:
        namespace = self.namespace or (HOST if self.client == "host" else OUTSIDE)
        stranger = STRANGER6 if ":" in self.to else STRANGER
        source = None if namespace != OUTSIDE else stranger if self.client == "outside" else self.client
        return dial(namespace, source, self.protocol, self.to, self.port, seconds)

    def words(self) -> list[str]:
        address = f"[{self.to}]" if ":" in self.to else self.to
        return [f"{address}:{self.port}/{self.protocol}", "--from", self.client]

    def path(self) -> Json:
        (path,) = self.cli.json("why", *self.words(), status=None)["paths"]
        return path

    def text(self) -> str:
        return " ".join(self.cli.text("why", *self.words(), status=None).out.split())

    def is_(self, outcome: str, cause: str | None = None, says: Sequence[str] = ()) -> Json:
        """The client gets this, and `why` says so."""
        eventually(lambda: self.gets(2 if outcome == "dropped" else 10) == outcome)
        path = self.path()
        assert (path["outcome"], path["cause"]) == (outcome, cause), path
        assert cause is None or path["remedy"]["summary"], path
        text = self.text() if says else ""
        assert all(words in text for words in says), text
        return path

    def is_mended(self, path: Json) -> None:
        """Runs the printed fix."""
        assert path["remedy"]["by_hand"], path
        sh("\n".join(path["remedy"]["by_hand"]))
        self.is_("served")
