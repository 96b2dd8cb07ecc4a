"""An engine that is late, hangs, restarts or talks nonsense means unknown, never dead."""

import contextlib
import ctypes
import itertools
import json
import os
import random
import shutil
import signal
import socket
import threading
from functools import partial
from pathlib import Path

from rig import net
from rig.agent import Agent, Cli
from rig.catalog import BARE, SYSTEMD, case
from rig.engines import Docker, web_server
from rig.second_docker import CGROUP as SECOND_CGROUP
from rig.second_docker import SecondDocker
from rig.shaped import Shaped, leak
from rig.system import defer, eventually, run, scratch, send_signal, throughout


@case(wide=(SYSTEMD,))
def docker_appears_hangs_and_restarts() -> None:
    Docker.service("stop")
    agent = Agent("--interval", "2s", grace=3, forward_grace=60)
    before = agent.resident_kib()
    docker = Docker({"live-restore": True})
    durable = docker.publish("durable", 8700)
    agent.knows(8700, durable.id, "durable")

    docker.freeze()
    assert Cli().json("scan", status=None)["leaks"] == []
    eventually(lambda: not agent.leaks() and "docker" in agent.metrics().sources_down())
    assert any(
        check["name"] == "docker" and not check["ok"] for check in agent.json("doctor", status=1)["checks"]
    )
    docker.thaw()
    eventually(lambda: agent.finds_nothing() and not agent.metrics().sources_down())

    docker.service("restart")
    agent.knows(8700, durable.id, "durable")
    agent.stays_quiet(seconds=5)
    agent.memory_returns_to(before)


@case(wide=[SYSTEMD], seconds=600)
def a_second_dockerd_is_missed_only_while_it_has_left_something() -> None:
    docker, second, agent = Docker(), SecondDocker(), Agent("--interval", "2s", grace=3, forward_grace=3)
    shop = docker.publish("shop", 8702)
    other = second.start("other", web_server("other", 8703), "--network", "host")
    agent.knows(8703, other.id, "other")
    init = second.init_pid(other)
    second.stop()
    eventually(lambda: agent.metrics().sources_down() == {"docker"})

    (rule,) = net.dnat_rules(8702)
    docker.remove(shop)
    run("iptables", "-t", "nat", *rule.split())
    agent.webhook.wait_for("firing", 8702)
    assert "restart" not in str(agent.json("why", 8702, status=1)["notes"]).lower()
    agent.text("reclaim", 8702, "--yes")

    send_signal(signal.SIGKILL, init)
    (SECOND_CGROUP / "cgroup.kill").write_text("1")
    eventually(lambda: not agent.metrics().sources_down())
    agent.text("doctor")


def http(body: bytes, head: bytes = b"200 OK") -> bytes:
    return b"HTTP/1.1 %b\r\nContent-Length: %d\r\n\r\n%b" % (head, len(body), body)


NONSENSE = (
    b"",
    random.Random(6).randbytes(3000),
    http(b"<html>"),
    http(b'[{"Id": 7, "Names": null, "Ports": [{"PublicPort": 1e99}]}]'),
    http(b"[" * 100_000),
    http(b"busy", b"500 Internal Server Error"),
    b"HTTP/1.1 200 OK\r\nContent-Length: 99999999999\r\n\r\n[",
    b"HTTP/1.1 200 OK\r\n\r\n[" + b" " * 40_000_000,
)


class Babbler:
    """An engine's socket that answers each connection with the next piece of nonsense."""

    def __init__(self) -> None:
        self.path: Path = scratch() / "engine.sock"
        self.connections = 0
        self._server = socket.create_server(str(self.path), family=socket.AF_UNIX)
        threading.Thread(target=self._serve, daemon=True).start()
        defer(self._server.shutdown, socket.SHUT_RDWR)

    def _serve(self) -> None:
        with self._server, contextlib.suppress(OSError):
            for reply in itertools.cycle(NONSENSE):
                with self._server.accept()[0] as client, contextlib.suppress(OSError):
                    client.recv(4096)
                    client.sendall(reply)
                self.connections += 1


@case(BARE)
def engines_answer_garbage() -> None:
    engines = {kind: Babbler() for kind in ("docker", "containerd", "cri")}
    flags = [word for kind, engine in engines.items() for word in ("--engine", f"{kind}={engine.path}")]
    agent, healthy = Agent("--interval", "1s", *flags), Shaped()
    before = agent.resident_kib()
    healthy.start(lambda: net.listener(8001))
    leak(agent, 8000)
    eventually(
        lambda: agent.leaks() and min(one.connections for one in engines.values()) > len(NONSENSE), 120
    )
    throughout(lambda: agent.metrics().sources_down() == set(engines), 2)
    assert {spot["source"] for spot in agent.json("scan", status=1)["blind_spots"]} == set(engines)
    assert agent.webhook.history() == [("firing", 8000)]
    agent.memory_returns_to(before)


def hung_mount() -> Path:
    """A FUSE file system whose server never answers."""
    place, server = scratch(), os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={server},rootmode=40000,user_id=0,group_id=0,allow_other"
    assert ctypes.CDLL(None).mount(b"hung", bytes(place), b"fuse", 0, options.encode()) == 0
    defer(run, "umount", "--lazy", "--no-canonicalize", place)
    defer(os.close, server)
    return place


def make_directory(path: str) -> Path:
    Path(path).mkdir(parents=True)
    defer(shutil.rmtree, path)
    return Path(path)


@case(BARE)
def podman_users_homes_hang() -> None:
    """Their container's name is wanted at every look. Root's Podman still gives names, and SIGTERM works."""
    users, homes, accounts = range(2000, 2005), hung_mount(), Path("/etc/passwd")
    known = accounts.read_text()
    defer(accounts.write_text, known)
    accounts.write_text(known + "".join(f"u{uid}:x:{uid}:{uid}::{homes}/{uid}:/bin/sh\n" for uid in users))
    agent = Agent("--interval", "1s")
    before = agent.status("Threads")
    for uid in users:
        make_directory(f"/run/user/{uid}/libpod")
    nameless = Shaped("user.slice/user-2000.slice/user@2000.service/user.slice/libpod-{id}.scope")
    nameless.start(partial(net.listener, 8000))
    eventually(lambda: "podman" in agent.metrics().sources_down())

    named = Shaped("machine.slice/libpod-{id}.scope")
    store = make_directory("/run/containers/storage/overlay-containers")
    (store / "containers.json").write_text(json.dumps([{"id": named.id, "names": ["billing"]}]))
    named.start(partial(net.listener, 8001))
    agent.knows(8001, named.id, "billing")
    # Long enough for every question to run out of time twice more.
    throughout(lambda: agent.status("Threads") <= before + len(users) + 2, 11)
    assert [spot["source"] for spot in agent.json("scan")["blind_spots"]] == ["podman"]
    agent.stop()
