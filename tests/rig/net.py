"""The network as the system's own tools see it, which is what portleak's answers are held against."""

import contextlib
import errno
import http.client
import re
import socket
import threading

from rig.system import defer, run, sh


def get(port: int, path: str = "/", host: str = "127.0.0.1", seconds: float = 10) -> tuple[int, str]:
    connection = http.client.HTTPConnection(host, port, timeout=seconds)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def answer(port: int, host: str = "127.0.0.1") -> str | None:
    """What the web server behind a port says. A test container says its name."""
    try:
        return get(port, host=host, seconds=5)[1].strip()
    except (OSError, http.client.HTTPException):
        return None


def holders(port: int) -> dict[int, str]:
    """By pid, the name of each process that `ss` shows on a port."""
    listing = run("ss", "-Htulnp", f"sport = :{port}").out
    return {int(pid): name for name, pid in re.findall(r'\("([^"]*)",pid=(\d+)', listing)}


def held_by(port: int, name: str) -> list[int]:
    """The pids of those holders of a port whose name starts with `name`."""
    return [pid for pid, holder in holders(port).items() if holder.startswith(name)]


def bound(port: int, host: str = "0.0.0.0", protocol: str = "tcp") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    made = socket.socket(family, socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM)
    try:
        if family == socket.AF_INET6:
            made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        made.bind((host, port))
    except OSError:
        made.close()
        raise
    return made


def listener(port: int, host: str = "0.0.0.0") -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def serve(server: socket.socket, name: str) -> None:
    """Answers every request with `name`, from a thread. A client that hangs up does not end it."""

    def answer_all() -> None:
        while True:
            with server.accept()[0] as client, contextlib.suppress(ConnectionError):
                client.recv(4096)
                client.sendall(f"HTTP/1.0 200 OK\r\n\r\n{name}".encode())

    threading.Thread(target=answer_all, daemon=True).start()


def is_taken(port: int, host: str = "0.0.0.0", protocol: str = "tcp") -> bool:
    """Tries to bind the port. The agent sees a failure here like any other."""
    try:
        bound(port, host, protocol).close()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return True
    return False


def nat_rules(*chain: str, program: str = "iptables") -> list[str]:
    return run(program, "-t", "nat", "-S", *chain).out.splitlines()


def dnat_rules(port: int) -> list[str]:
    return [rule for rule in nat_rules() if f"--dport {port} -j DNAT" in rule]


def outside_host() -> tuple[str, list[str]]:
    """Plugs in a second host. Returns our address on its link, and the words that run a program there."""
    sh("""
        ip netns add outside
        ip link add outside0 up type veth peer name eth0 netns outside
        ip address add 10.23.0.1/24 dev outside0
        ip -n outside address add 10.23.0.2/24 dev eth0
        ip -n outside link set eth0 up
        iptables -I FORWARD -i outside0 -j ACCEPT
    """)
    defer(sh, "ip link del outside0; ip netns del outside")
    defer(sh, "iptables -D FORWARD -i outside0 -j ACCEPT", None)  # a firewall reload may have taken it
    return "10.23.0.1", ["ip", "netns", "exec", "outside"]
