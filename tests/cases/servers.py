"""The HTTP port and the control socket, under slow, oversized and simultaneous requests."""

import contextlib
import resource
import socket
import time
from collections.abc import Callable

from rig import net
from rig.agent import HTTP_PORT, Agent
from rig.catalog import BARE, case
from rig.shaped import leak
from rig.system import eventually

PATIENCE = 20
"""Seconds. The agent's own timeouts are 5."""


def is_closed(client: socket.socket) -> bool:
    """Reads whatever has come, without waiting."""
    client.setblocking(False)
    try:
        while client.recv(65536):
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True


def withstands_abuse(
    connect: Callable[[], socket.socket], opening: bytes, works: Callable[[], object]
) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with connect() as silent, connect() as dripping:
        dripping.sendall(opening)
        assert works()
        deadline = time.monotonic() + PATIENCE
        while not is_closed(dripping):
            assert time.monotonic() < deadline, "a byte now and then keeps a connection open"
            with contextlib.suppress(ConnectionError):
                dripping.send(b"a")
            time.sleep(0.5)
        eventually(lambda: is_closed(silent), PATIENCE)

    with connect() as oversized:
        with contextlib.suppress(ConnectionError):
            oversized.sendall(opening + b"a" * 30_000_000)
        eventually(lambda: is_closed(oversized), PATIENCE)

    crowd = [connect() for _ in range(500)]
    assert works(), "idle connections keep a real client out"
    eventually(lambda: all(map(is_closed, crowd)), PATIENCE)
    for client in crowd:
        client.close()


@case(BARE)
def http_port_under_abuse() -> None:
    agent = Agent()
    leak(agent, 8000)
    before = agent.resident_kib()
    withstands_abuse(
        lambda: socket.create_connection(("127.0.0.1", HTTP_PORT), timeout=PATIENCE),
        b"GET /metrics HTTP/1.1\r\nX-Padding: ",
        lambda: agent.metric("portleak_leaks") == 1,
    )
    agent.memory_returns_to(before)


@case(BARE)
def control_socket_under_abuse() -> None:
    agent = Agent()
    leak(agent, 8000)
    announced, before = agent.only_leak()["id"], agent.resident_kib()

    def connect() -> socket.socket:
        client = socket.socket(socket.AF_UNIX)
        client.connect(str(agent.state_dir / "control.sock"))
        client.settimeout(PATIENCE)
        return client

    withstands_abuse(
        connect, b'{"', lambda: agent.metric("portleak_leaks") == 1 and agent.only_leak()["id"] == announced
    )
    agent.memory_returns_to(before)


@case(BARE)
def http_serves_three_paths_and_no_secrets() -> None:
    agent = Agent("--webhook", "http://127.0.0.1:9099/s3cret", env={"API_KEY": "s3cret"})
    leak(agent, 8000)
    statuses = {
        path: net.get(HTTP_PORT, path)[0] for path in ("/healthz", "/readyz", "/metrics", "/state.json")
    }
    assert statuses == {"/healthz": 200, "/readyz": 200, "/metrics": 200, "/state.json": 404}
    assert "s3cret" not in agent.metrics().text + agent.log + agent.text("doctor", status=None).out
