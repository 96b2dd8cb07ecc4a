"""Ten thousand containers die on a node where one thing after another goes wrong."""

import contextlib
import itertools
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from rig import bridged, net
from rig.agent import Agent
from rig.bridged import Bridged
from rig.catalog import BARE, case
from rig.launchers import with_stderr
from rig.log_pipe import LONG_NODE_NAME, unread_pipe
from rig.processes import Process
from rig.shaped import Leaky, Shaped
from rig.system import eventually, fill, note, run, send_signal, sh, small_disk, throughout

ROUNDS, DEATHS_PER_ROUND = 20, 500
ALIVE, SHARED_PORTS = 40, range(7000, 7060)
WARM_UP = 5
"""Rounds. By then the agent has met each fault, and remembers as many dead containers as it ever will."""
MOST_GROWTH_KIB = 512
"""About 100 bytes for each death between the two readings."""


class Crowd:
    """Healthy containers that take turns on a few ports. Each lives while `ALIVE` others start."""

    def __init__(self) -> None:
        self.deaths = 0
        self._alive: deque[Callable[[], None]] = deque()
        self._ports = itertools.cycle(SHARED_PORTS)

    def turn_over(self, deaths: int) -> None:
        wanted = self.deaths + deaths
        while self.deaths < wanted:
            self._alive.append(self._start(next(self._ports)))
            if len(self._alive) > ALIVE:
                self._alive.popleft()()
                self.deaths += 1

    def leave(self) -> None:
        while self._alive:
            self._alive.popleft()()

    @staticmethod
    def _start(port: int) -> Callable[[], None]:
        """Returns what ends it. Only one in ten has namespaces, which make it four times as slow."""
        container = Shaped()
        if port % 10 == 0:
            container.start(partial(net.listener, port))
            return container.remove
        script = f"echo 0 > {container.cgroup}/cgroup.procs && exec httpd -f -p {port}"
        pid = os.posix_spawn("/usr/bin/busybox", ["sh", "-c", script], {})

        def end() -> None:
            eventually((container.cgroup / "cgroup.procs").read_text)
            os.kill(pid, signal.SIGKILL)
            assert os.WIFSIGNALED(os.waitpid(pid, 0)[1]), "it ended by itself"
            container.remove()

        return end


@dataclass(frozen=True)
class Planted:
    port: int
    kind: str
    owner: str
    end: Callable[[], object]
    others: int = 0


class Soak:
    def __init__(self) -> None:
        bridged.bridge()
        pipe, self._log_reader = unread_pipe()
        flags = ("--interval", "5s", "--node-name", LONG_NODE_NAME)
        self.agent = Agent(*flags, grace=4, forward_grace=8, launcher=with_stderr(pipe), start=False)
        small_disk(self.agent.state_dir, "8m")
        self.agent.start()
        self.crowd, self.log = Crowd(), bytearray()
        self.planted: list[Planted] = []
        self._ports = itertools.count(20_000, 50)  # clear of the agent's port and the ephemeral ones
        self.resident = Bridged(2)
        bridged.docker_iptables(self.resident, 8000)

    def read_log(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while text := os.read(self._log_reader, 65536):
                self.log += text

    def leaked_ports(self) -> set[int]:
        """A scrape makes the agent look at nothing, so it has to notice by itself."""
        return {int(labels["port"]) for labels, _ in self.agent.metrics().series("portleak_leak_info")}

    def heap_at_rest_kib(self) -> int:
        """A look or a save takes up to a MiB more, which the agent gives back a second later."""
        readings = []
        for _ in range(6):
            time.sleep(0.5)
            readings.append(self.agent.resident_kib())
        return min(readings)

    def published(self, number: int, write_rule: Callable[[Bridged, int], None]) -> tuple[Bridged, int]:
        container, port = Bridged(number), next(self._ports)
        write_rule(container, port)
        return container, port

    def reclaim(self, port: int) -> None:
        assert self.agent.json("reclaim", port, "--yes")["outcome"] == "done"

    def survivor(self, is_reclaimed: bool) -> Planted:
        container = Leaky(port := next(self._ports))
        container.die()
        end = partial(self.reclaim, port) if is_reclaimed else container.server.kill
        return Planted(port, "surviving_process", container.id, end)

    def stale_rule(self) -> Planted:
        container, port = self.published(3, bridged.nerdctl)
        self.agent.knows(port, container.id)
        container.remove()
        return Planted(port, "stale_forward", container.id, partial(self.reclaim, port))

    def stale_range(self) -> Planted:
        def write_rule(container: Bridged, first: int) -> None:
            bridged.netavark_iptables_range(container, range(first, first + 50), 1000)

        container, port = self.published(4, write_rule)
        self.agent.knows(port, container.id)
        container.remove()
        flush = partial(
            sh, "for chain in HOSTPORT-DNAT DN-1D8721804F16F; do iptables -t nat -F NETAVARK-$chain; done"
        )
        return Planted(port, "stale_forward", container.id, flush, others=49)

    @contextlib.contextmanager
    def lookalikes(self) -> Iterator[None]:
        """A slow exit and a slow teardown, each within its grace, and two sockets that live on."""
        slow, (unplugged, _) = Leaky(next(self._ports)), self.published(5, bridged.portmap_nftables)
        self.agent.knows(slow.port, slow.id)
        slow.die()
        unplugged.remove()
        self.crowd.turn_over(5)
        slow.server.kill()
        run("nft", "flush", "chain", "ip", "cni_hostport", "hostports")

        manager, borrower = Leaky(next(self._ports)), Shaped()
        with net.listener(next(self._ports)) as lent:
            lender = Process(keep=[lent.fileno()])
            borrower.start(keep=[lent.fileno()])
        manager.let_escape(manager.server, "system.slice/helper.service")
        manager.remove()
        borrower.remove()
        yield
        manager.server.kill()
        lender.kill()

    @contextlib.contextmanager
    def failing_receiver(self) -> Iterator[None]:
        webhook, attempts = self.agent.webhook, self.agent.webhook.attempts
        webhook.status = 503
        yield
        eventually(lambda: webhook.attempts > attempts)
        webhook.status = 204

    @contextlib.contextmanager
    def full_disk(self) -> Iterator[None]:
        def is_full() -> bool:
            """A save that was under way may have made room, by replacing a larger file."""
            fill(self.agent.state_dir)
            return self.agent.metric("portleak_state_saved") == 0

        filler = fill(self.agent.state_dir)
        yield
        eventually(is_full)
        filler.unlink()
        eventually(lambda: self.agent.metric("portleak_state_saved") == 1)

    @contextlib.contextmanager
    def lost_events(self) -> Iterator[None]:
        """The agent is stopped and its ring is full, while containers come and go and one leaks."""
        lost = self.agent.metric("portleak_events_lost_total")
        send_signal(signal.SIGSTOP, self.agent.process.pid)
        with net.listener(8001), socket.socket() as wanting:
            for _ in range(20_000):
                with contextlib.suppress(OSError):
                    wanting.bind(("", 8001))
        self.crowd.turn_over(2 * ALIVE)
        self.planted.append(self.survivor(is_reclaimed=False))
        send_signal(signal.SIGCONT, self.agent.process.pid)
        yield
        assert self.agent.metric("portleak_events_lost_total") > lost

    @contextlib.contextmanager
    def firewall_restart(self) -> Iterator[None]:
        """The live container's rule is gone for a while."""
        rules = run("iptables-save", "-t", "nat").out
        run("nft", "flush", "ruleset")
        assert not self.agent.claims(8000)
        run("iptables-restore", stdin=rules)
        yield

    def round(self, number: int) -> None:
        faults = (self.failing_receiver, self.full_disk, self.lost_events, self.firewall_restart)
        earlier = len(self.planted)
        with faults[number % len(faults)](), self.lookalikes():
            self.planted += [self.survivor(True), self.survivor(False), self.stale_rule(), self.stale_range()]
            leaks = self.planted[earlier:]
            self.crowd.turn_over((number + 1) * DEATHS_PER_ROUND - self.crowd.deaths - 100)
            eventually(lambda: self.leaked_ports() == {leak.port for leak in leaks})
            sh("iptables-save -t nat | iptables-restore")  # the same rules, under new handles
            self.crowd.turn_over(50)
            for leak in leaks:
                leak.end()
            self.crowd.turn_over(50)
            eventually(lambda: not self.leaked_ports())


@case(wide=[BARE], seconds=2400)
def ten_thousand_deaths_among_faults() -> None:
    soak, began = Soak(), time.monotonic()
    agent, heaps, handles = soak.agent, [], []
    for number in range(ROUNDS):
        soak.round(number)
        if not ROUNDS // 4 <= number < ROUNDS * 3 // 4:
            soak.read_log()
        heaps.append(soak.heap_at_rest_kib())
        handles.append(agent.status("Threads") + len(list(Path(f"/proc/{agent.process.pid}/fd").iterdir())))
    soak.crowd.leave()

    def calls_about(port: int) -> list[tuple[str, str, str, int]]:
        calls = [call for call in agent.webhook.accepted if call["leak"]["port"] == port]
        return [(c["status"], c["leak"]["kind"], c["leak"]["owner"]["id"], c["others"]) for c in calls]

    eventually(lambda: len(agent.webhook.accepted) >= 2 * len(soak.planted))
    throughout(lambda: not soak.leaked_ports(), agent.forward_grace + 2)
    metrics = agent.metrics()
    note(f"{soak.crowd.deaths} deaths and {len(soak.planted)} leaks in {time.monotonic() - began:.0f} s")
    note(f"after each round, the heap in KiB: {heaps}; threads and descriptors: {handles}")
    for name in ("events_lost", "log_lines_dropped"):
        note(f"{name}: {metrics.total(f'portleak_{name}_total'):.0f}")

    assert {port for _, port in agent.webhook.history()} == {leak.port for leak in soak.planted}
    for leak in soak.planted:
        expected = [(status, leak.kind, leak.owner, leak.others) for status in ("firing", "resolved")]
        assert calls_about(leak.port) == expected, (leak.port, calls_about(leak.port))
    assert metrics.total("portleak_leaks_detected_total") == sum(1 + leak.others for leak in soak.planted)
    assert metrics.total("portleak_log_lines_dropped_total") > 0
    assert agent.finds_nothing()
    agent.knows(8000, soak.resident.id)

    early, late = slice(WARM_UP, WARM_UP + 4), slice(-4, None)
    assert median(heaps[late]) - median(heaps[early]) <= MOST_GROWTH_KIB, heaps
    assert median(handles[late]) <= max(handles[early]), handles
    assert agent.status("VmHWM") < 32 * 1024
    agent.stop()
    soak.read_log()
    assert b"panicked" not in soak.log
