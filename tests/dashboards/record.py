"""Makes trouble on three nodes, and prints what a real Prometheus answers to each query of the dashboards.

host-1 has one of everything. worker-1 is scraped as a pod, can only poll, and sees one of the leaks.
The agent of host-2 is down.
"""

import contextlib
import json
import os
import socket
import threading
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from rig import bridged, clients, net, screen
from rig.agent import HTTP_PORT, Agent
from rig.bridged import Bridged
from rig.clients import NEIGHBOUR, OUTSIDE, WAN
from rig.shaped import Leaky, Shaped
from rig.system import Background, Json, eventually, run, scratch, sh

STEP = 4
"""Seconds between scrapes."""
AS_WITHOUT_BTF = 'mount -t tmpfs none /sys/kernel && mkdir /sys/kernel/mm && exec "$@"'
VIEWS = {"fleet": ("fleet", ".+"), "host-1": ("node", "host-1"), "worker-1": ("node", "worker-1")}
"""A dashboard, and its variable `instance`."""


class Polling(Agent):
    http_port = 19700


def ask(path: str, **parameters: object) -> Json:
    status, text = net.get(9090, f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}", seconds=60)
    assert status == 200, text
    return json.loads(text)["data"]["result"]


def scraped(query: str) -> None:
    eventually(lambda: ask("query", query=query), 180, pause=1)


def start_prometheus() -> None:
    targets = [
        (HTTP_PORT, {"instance": "host-1"}),
        (Polling.http_port, {"instance": "worker-1", "namespace": "portleak", "pod": "portleak-x7k2p"}),
        (9, {"instance": "host-2"}),
    ]
    static = [{"targets": [f"127.0.0.1:{port}"], "labels": labels} for port, labels in targets]
    job = {"job_name": "portleak", "scrape_interval": f"{STEP}s", "static_configs": static}
    home = scratch()
    (home / "config.yaml").write_text(json.dumps({"scrape_configs": [job]}))
    flags = (f"--config.file={home}/config.yaml", f"--storage.tsdb.path={home}/data")
    Background("/job/prometheus", *flags, "--web.listen-address=127.0.0.1:9090")
    scraped("count(count_over_time(portleak_leaks[1m]) > 1)")


def published(agent: Agent, number: int, port: int) -> Bridged:
    container = Bridged(number)
    container.sh(f"ip link set lo up; ip route add default via {bridged.HOST}")
    bridged.docker_iptables(container, port)
    agent.knows(port, container.id)
    return container


def fail_to_bind(port: int) -> None:
    with contextlib.suppress(OSError):
        socket.create_server(("", port))


def dial_for_ever(port: int) -> None:
    while True:
        clients.dial(OUTSIDE, NEIGHBOUR, "tcp", WAN, port, 0.1)
        time.sleep(1)


def end_tidily(agent: Agent) -> None:
    """A socket and a rule each outlive their container for less than the grace."""
    container = Leaky(8009)
    agent.knows(8009, container.id)
    container.die()
    container.server.kill()
    published(agent, 9, 8010).remove()
    run("iptables", "-t", "nat", "-D", "DOCKER", len(net.nat_rules("DOCKER")) - 1)
    eventually(lambda: not agent.claims(8010))


def make_trouble() -> dict[str, str]:
    """Returns the containers' short ids."""
    bridged.bridge()
    clients.plug_in_outside()
    run("sysctl", "-qw", "net.ipv4.ip_forward=1")
    flags = ("--auto-reclaim", "dry-run", "--auto-reclaim-delay", "0s", "--disable-hooks", "listen")
    agent = Agent(*flags, grace=5, forward_grace=5)
    own = (f"--listen=127.0.0.1:{Polling.http_port}", "--ignore-port=8001-8010", "--allow-exposed=8003")
    launcher = ("unshare", "-m", "sh", "-c", AS_WITHOUT_BTF, "-")
    polling = Polling(*own, "--interval", "3s", launcher=launcher, webhook=agent.webhook)
    start_prometheus()
    end_tidily(agent)

    api, successor = Leaky(8000), Shaped()
    for one in (agent, polling):
        one.knows(8000, api.id)
    api.die()
    old, idle, shop = published(agent, 2, 8001), published(agent, 3, 8002), published(agent, 4, 8003)
    old.remove()
    idle.remove()
    scraped('count(portleak_leak_info{instance="host-1"}) == 3')
    successor.start(lambda: fail_to_bind(8000))
    Bridged(2)  # has the address that port 8001 leads to

    shop.start(lambda: os.setns(os.pidfd_open(shop.pid), os.CLONE_NEWNET), lambda: net.listener(88, "::1"))
    sh(f"iptables -t nat -A DOCKER -p tcp --dport 8004 -j DNAT --to {shop.address}:88")
    sh("iptables -A INPUT -i wan0 -p tcp --dport 8003 -j DROP")
    agent.knows(8004, shop.id)
    threading.Thread(target=dial_for_ever, args=[8004], daemon=True).start()

    for metric in ("leak_blocked_info", "leak_misrouting", "broken_port_info", "firewall_bypassed_ports"):
        scraped(f'portleak_{metric}{{instance="host-1"}} > 0')
    scraped('portleak_leak_info{instance="worker-1"}')
    named = {"api": api, "successor": successor, "old": old, "idle": idle, "shop": shop}
    return {name: container.id[:12] for name, container in named.items()}


def answers(dashboard: str, instance: str, start: int, end: int) -> Iterator[tuple[str, Json]]:
    for panel in json.loads(Path(f"/job/dashboards/portleak-{dashboard}.json").read_text())["panels"]:
        for target in panel.get("targets", []):
            query = target["expr"].replace("$job", "portleak").replace("$instance", instance)
            query = query.replace("$__rate_interval", f"{4 * STEP}s")
            if target.get("instant"):
                yield target["expr"], ask("query", query=query, time=end)
            else:
                yield target["expr"], ask("query_range", query=query, start=start, end=end, step=STEP)


def main(out: TextIO) -> None:
    start = int(time.time())
    ids = make_trouble()
    end = int(time.time()) + 1
    # A graph's points are whole steps from its start, and the last has to see the last scrape.
    start -= (start - end) % STEP
    views = {name: dict(answers(*view, start, end)) for name, view in VIEWS.items()}
    print(json.dumps({"ids": ids, "start": start, "end": end, "views": views}, indent=0), file=out)


if __name__ == "__main__":
    line = screen.take()
    screen.run_program(lambda: main(line), line)
