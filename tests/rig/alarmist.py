"""A second agent whose ledger calls every claim leaked, so that only the veto protects a look-alike.

In a run without it, the functions here do nothing.
"""

import contextlib
from collections.abc import Callable, Iterator

from rig.agent import HTTP_PORT, Agent, Cli
from rig.system import Json, eventually, note, scratch
from rig.webhook import Receiver

RECEIVER_PORT = 9098
PORTS_OF_THE_RIG = (RECEIVER_PORT, 9099, HTTP_PORT, HTTP_PORT + 1)
"""Both receivers and both agents. Ending the runner would leave nobody to say what happened."""


class Alarmist(Agent):
    program = "/opt/portleak-alarmist"
    http_port = HTTP_PORT + 1

    def __init__(self) -> None:
        self.pause_file = scratch() / "paused"
        self.ignored_ports: set[int] = set()
        self.has_tried = False
        limits = {
            "PORTLEAK_AUTO_RECLAIM_PER_HOUR": "1000",
            "PORTLEAK_AUTO_RECLAIM_BREAKER": "1000",
            "PORTLEAK_AUTO_RECLAIM_PAUSE_FILE": str(self.pause_file),
        }
        super().__init__(
            *("--listen", f"127.0.0.1:{self.http_port}", "--interval", "2s"),
            *("--auto-reclaim", "on", "--auto-reclaim-delay", "0s"),
            grace=1,
            forward_grace=1,
            webhook=Receiver(RECEIVER_PORT),
            env=limits,
            start=False,
        )
        self.start_ignoring(*PORTS_OF_THE_RIG)

    def start_ignoring(self, *ports: int) -> None:
        self.ignored_ports.update(ports)
        self._command += [f"--ignore-port={port}" for port in ports]
        self.start()

    def calls_leaked(self, port: int) -> bool:
        claims = self.claims(port)
        assert any(claim["state"] == "leaked" for claim in claims), f"the alarmist is not alarmed: {claims}"
        return True

    def attempts(self, port: int) -> list[Json]:
        """What automatic reclaim has told of this port, unless it was stopped before it could try."""
        told = [call["reclaim"] for call in self.webhook.accepted if call["leak"]["port"] == port]
        return [attempt for attempt in told if attempt and attempt["outcome"] != "stopped"]

    def reclaims_in_vain(self, port: int, is_claimed: bool, works: Callable[[], object]) -> None:
        if is_claimed:
            eventually(lambda: self.calls_leaked(port))
            # It tries one port after another, each with a full look.
            eventually(lambda: self.attempts(port), 300)
        assert works(), f"the alarmist's automatic reclaim did harm: {self.attempts(port)}"
        report = self.json("reclaim", "--all", "--yes", status=None)
        refusals = [
            (entry["port"], entry["refusal"]["reason"]) for entry in report["ports"] if entry["refusal"]
        ]
        metrics = self.metrics()
        vetoes = {labels["sign"]: count for labels, count in metrics.series("portleak_reclaim_vetoes_total")}
        note(f"the alarmist refuses {refusals}; its vetoes are {vetoes}")
        assert works(), f"the alarmist's reclaim did harm: {report}"
        assert not is_claimed or port in dict(refusals), f"the alarmist did not refuse {port}: {report}"
        stopped = {labels["cause"] for labels, on in metrics.series("portleak_auto_reclaim_stopped") if on}
        # Between two runs a container is really dead, so restarts may have had its port freed twice.
        assert stopped <= {"paused", "port_comes_back"}, "the alarmist's automatic reclaim has given up"
        self.has_tried = True


_running: Alarmist | None = None


@contextlib.contextmanager
def beside_the_case() -> Iterator[None]:
    """It is there from the case's first step to its last, and gone before the clean-up."""
    global _running
    _running = Alarmist()
    try:
        yield
        if _running:
            assert _running.has_tried, "the case neither calls alarmist.spares nor has an excuse"
            _running.stop()
    finally:
        _running = None


def spares(sober: Cli, port: int, works: Callable[[], object]) -> None:
    """If `sober` sees a claim on the port, the alarmist calls it leaked. Both ways to reclaim do no harm."""
    if _running and port not in _running.ignored_ports and not _running.pause_file.exists():
        _running.reclaims_in_vain(port, any(not claim["foreign"] for claim in sober.claims(port)), works)


def excuse(reason: str, *ports: int) -> None:
    """For the rest of the case it leaves these ports alone, or everything if none is named."""
    global _running
    if _running:
        note(f"the alarmist is excused from {ports or 'the rest'}: {reason}")
        _running.stop()
        if ports:
            _running.start_ignoring(*ports)
        else:
            _running = None


@contextlib.contextmanager
def paused(reason: str) -> Iterator[None]:
    """It goes on looking during this part of a case, but frees nothing."""
    with contextlib.ExitStack() as afterwards:
        if _running:
            note(f"the alarmist is paused: {reason}")
            _running.pause_file.touch()
            afterwards.callback(_running.pause_file.unlink)
        yield
