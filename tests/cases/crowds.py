"""Nodes with tens of thousands of sockets or stale rules."""

import json
import os
import resource
import socket
import time

from rig import bridged, net
from rig.agent import HTTP_PORT, Agent
from rig.catalog import BARE, case
from rig.processes import Process
from rig.shaped import leak
from rig.system import Background, eventually, note, run, scratch

SHIPPED_LIMIT_KIB = 192 * 1024


def hold_udp_sockets(user: int, count: int) -> Process:
    def bind_all() -> list[socket.socket]:
        resource.setrlimit(resource.RLIMIT_NOFILE, (100_000, 100_000))
        os.setuid(user)
        return [
            net.bound(20_000 + index % 40_000, f"127.0.0.{1 + index // 40_000}", "udp")
            for index in range(count)
        ]

    return Process(bind_all)


@case(wide=[BARE], seconds=900)
def one_users_sockets_hide_nobody_elses() -> None:
    agent = Agent()
    hog = hold_udp_sockets(1000, 70_000)
    server = leak(agent, 8000).server
    (spot,) = agent.json("scan", status=1)["blind_spots"]
    assert "user 1000 has 70000 sockets" in spot["reason"] and "limit on open files" in spot["reason"]
    assert agent.json("reclaim", 8000, "--yes")["outcome"] == "done" and not net.holders(8000)
    listed = {claim["port"] for claim in agent.json("ports")["ports"]}
    unlisted = next(port for port in range(20_000, 60_000) if port not in listed)
    assert agent.json("why", unlisted, status=3)["verdict"] == "unknown"
    server.kill()
    hog.kill()
    eventually(lambda: agent.finds_nothing() and not agent.json("scan")["blind_spots"])


@case(wide=[BARE], seconds=900)
def many_large_answers_at_once_fit_the_shipped_limit() -> None:
    agent, answers = Agent(), [scratch() / "answer" for _ in range(6)]
    hold_udp_sockets(0, 60_000)
    commands = []
    for answer in answers:
        with answer.open("w") as file:
            commands.append(Background(*agent.argv("ports", "-o", "json"), stdout=file.fileno()))
    assert [(command.process.wait(600), command.output) for command in commands] == [(0, "")] * 6
    assert len(json.loads(answers[-1].read_text())["ports"]) >= 60_000
    assert agent.status("VmHWM") < SHIPPED_LIMIT_KIB


def many_stale_rules_are_found_and_freed(count: int, tool: str) -> None:
    bridged.bridge()
    agent, slowest = Agent("--interval", "2s"), 0.0

    def found() -> bool:
        nonlocal slowest
        asked = time.monotonic()
        assert net.get(HTTP_PORT, "/healthz", seconds=60)[0] == 200
        slowest = max(slowest, time.monotonic() - asked)
        return agent.metric("portleak_leaks") == count

    bridged.stale_docker_rules(count, tool)
    eventually(found, 300)
    note(f"/healthz took up to {slowest:.1f} s")
    agent.status("VmHWM")
    assert "is free" in run(*agent.argv("reclaim", "--all", "--yes"), seconds=600).out
    assert net.nat_rules("DOCKER", program=tool) == ["-N DOCKER"]


@case(wide=[BARE], seconds=900)
def thousands_of_stale_rules() -> None:
    many_stale_rules_are_found_and_freed(8000, "iptables-nft")


@case(wide=[BARE], seconds=900)
def thousands_of_stale_legacy_rules() -> None:
    many_stale_rules_are_found_and_freed(2000, "iptables-legacy")
