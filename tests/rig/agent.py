"""portleak as a user meets it: the running agent, and its commands with and without one."""

import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from rig import net, schema
from rig.metrics import Metrics
from rig.system import Background, Json, Result, defer, eventually, note, run, scratch, throughout
from rig.webhook import Receiver

HTTP_PORT = 19642


def holders_of(leak: Json) -> dict[int, str]:
    return {holder["pid"]: holder["comm"] for claim in leak["claims"] for holder in claim["holders"]}


class Cli:
    """The commands, aimed at one state directory. Where no agent runs, they look for themselves."""

    program = "portleak"

    def __init__(self, grace: float = 1, forward_grace: float = 2):
        self.state_dir = scratch() / "state"
        self.grace, self.forward_grace = grace, forward_grace
        self.settings = ["--state-dir", str(self.state_dir)]
        self.graces = ["--grace", f"{grace * 1000:.0f}ms", "--forward-grace", f"{forward_grace * 1000:.0f}ms"]

    def argv(self, command: str, *args: object) -> list[str]:
        graces = [] if command in ("watch", "doctor") else self.graces
        return [self.program, command, *map(str, args), *self.settings, *graces]

    def text(self, command: str, *args: object, status: int | None = 0) -> Result:
        return run(*self.argv(command, *args), status=status)

    def json(self, command: str, *args: object, status: int | None = 0) -> Json:
        return schema.checked(self.text(command, *args, "-o", "json", status=status).out)

    def claims(self, port: int) -> list[Json]:
        return [claim for claim in self.json("ports")["ports"] if claim["port"] == port]

    def leaks(self) -> list[Json]:
        leaks: list[Json] = self.json("scan", status=None)["leaks"]
        return leaks

    def only_leak(self) -> Json:
        leaks = self.json("scan", status=1)["leaks"]
        assert len(leaks) == 1, leaks
        return leaks[0]

    def finds_nothing(self) -> bool:
        scan = self.json("scan")
        return not scan["leaks"] and not scan["broken"]


class Agent(Cli):
    """`portleak run`, ready, with short graces and a webhook. It has to outlive the case and end cleanly."""

    http_port = HTTP_PORT
    running: ClassVar[set["Agent"]] = set()
    """Those that have been started, and that their case has not ended."""

    def __init__(
        self,
        *flags: object,
        grace: float = 1,
        forward_grace: float = 2,
        webhook: Receiver | None = None,
        launcher: Sequence[object] = (),
        env: Mapping[str, str] | None = None,
        start: bool = True,
    ):
        super().__init__(grace, forward_grace)
        self.webhook = webhook or Receiver()
        self._command = [*launcher, *self.argv("run", "--webhook", self.webhook.url, *flags)]
        self.history_dir = self.state_dir.with_name("history")
        self._env = {"PORTLEAK_HISTORY_DIR": str(self.history_dir), **(env or {})}
        if start:
            self.start()

    def start(self, wait: bool = True) -> None:
        self.process = Background(*self._command, env=self._env)
        self.running.add(self)
        defer(lambda: self.stop() if self in self.running else None)
        if wait:
            eventually(lambda: not self.process.running or net.get(self.http_port, "/readyz")[0] == 200)
            assert self.process.running, "the agent ended at once"

    def stop(self) -> None:
        assert self.process.running, "the agent ended by itself"
        self.running.discard(self)
        self.process.process.send_signal(signal.SIGTERM)
        assert self.process.process.wait(30) == 0
        assert "panicked" not in self.log

    def crash(self) -> None:
        assert self.process.running, "the agent ended by itself"
        self.running.discard(self)
        self.process.kill()

    @property
    def log(self) -> str:
        return self.process.output

    def metrics(self) -> Metrics:
        status, text = net.get(self.http_port, "/metrics")
        assert status == 200
        return Metrics(text)

    def metric(self, name: str, **labels: object) -> float:
        return self.metrics().total(name, **labels)

    def status(self, field: str) -> int:
        """A number from /proc/PID/status."""
        value = int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[0])
        note(f"the agent's {field} is {value}")
        return value

    def resident_kib(self) -> int:
        """Heap and stacks. Pages of the binary and the ring buffer stay once touched, and are bounded."""
        return self.status("RssAnon")

    def memory_returns_to(self, kib: int, slack_kib: int = 3072) -> None:
        """Only for the static binary, which is the one that is released. glibc keeps what has been freed."""
        if "libc.so" not in Path(f"/proc/{self.process.pid}/maps").read_text():
            eventually(lambda: self.resident_kib() <= kib + slack_kib)

    def knows(self, port: int, owner_id: str, name: str | None = None) -> None:
        """Waits until every claim on a port is healthy and has this owner."""

        def known() -> bool:
            claims = self.claims(port)
            owners = [claim["owner"] or {} for claim in claims]
            assert {claim["state"] for claim in claims} == {"healthy"}, claims
            assert {owner.get("id") for owner in owners} == {owner_id}, claims
            assert name is None or {owner["name"] for owner in owners} == {name}, claims
            return True

        eventually(known)

    def stays_quiet(self, seconds: float | None = None) -> None:
        """No alarm so far, and none by the time both graces have passed."""
        eventually(self.finds_nothing)
        waited = self.forward_grace + 2 if seconds is None else seconds
        throughout(lambda: not self.webhook.accepted, waited)
        assert self.finds_nothing()
        assert self.metric("portleak_leaks_detected_total") == 0
        assert " broken " not in self.log

    def watch(self, *filters: object) -> "Watch":
        return Watch(self.argv("watch", *filters, "-o", "json"))


class Watch:
    """`portleak watch -o json`, subscribed."""

    def __init__(self, argv: Sequence[str]):
        self._file = scratch() / "events"
        with self._file.open("w") as events:
            self.process = Background(*argv, stdout=events.fileno())
        eventually(lambda: "watching" in self.process.output)

    @property
    def text(self) -> str:
        return self._file.read_text()

    def events(self, **wanted: object) -> list[Json]:
        *lines, _unfinished = self.text.split("\n")
        events = map(schema.checked, lines)
        return [event for event in events if all(event.get(key) == value for key, value in wanted.items())]

    def wait_for(self, **wanted: object) -> Json:
        return eventually(lambda: self.events(**wanted), 30)[0]
