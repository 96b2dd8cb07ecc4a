"""Places in a container's start or teardown where it waits until the case lets it go on."""

import contextlib
import fcntl
import json
import socketserver
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from rig.engines import Engine
from rig.system import Background, defer, eventually, run, scratch

RUNTIME = Path("/usr/local/bin/gated-runc")
WITH_RUNTIME = {"runtimes": {"gated": {"path": str(RUNTIME)}}}
"""For daemon.json."""


class Gate:
    """A lock on a file. It is open, except within `holds`."""

    def __init__(self) -> None:
        directory = scratch()
        directory.chmod(0o777)  # for rootless engines
        self._lock, self._reached = directory / "lock", directory / "reached"
        self._lock.touch()
        self._wait = f"touch {self._reached}; flock --shared {self._lock} true"

    @contextlib.contextmanager
    def holds(self, engine: Engine, *args: object) -> Iterator[None]:
        """Gives the engine a command, which waits here during the block and has to succeed after it."""
        self._reached.unlink(missing_ok=True)
        with self._lock.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            command = Background(*engine.command, *args)
            eventually(lambda: self._reached.exists() or not command.running, 120)
            assert command.running, f"it did not wait at the gate: {command.output}"
            yield
            assert command.running, f"it gave up: {command.output}"
        assert command.process.wait(120) == 0, command.output

    def in_runtime(self, verb: str = "create") -> tuple[str, ...]:
        """Flags for a container of a Docker `WITH_RUNTIME`. Its shim waits for this verb of runc's."""
        _install(RUNTIME, f'case " $* " in *" {verb} "*) {self._wait};; esac\nexec runc "$@"')
        return ("--runtime", "gated")

    def in_hook(self) -> tuple[str, ...]:
        """Options for Podman, which waits after the network and before conmon, as for a slow relabel."""
        hooks = scratch()
        _install(hooks / "hook", f"{self._wait}\nexec cat")
        hook = {"hook": {"path": str(hooks / "hook")}, "when": {"always": True}, "stages": ["precreate"]}
        (hooks / "gate.json").write_text(json.dumps({"version": "1.0.0", **hook}))
        return ("--hooks-dir", str(hooks))

    def in_volume(self, docker: Engine) -> tuple[str, ...]:
        """Flags for a container whose volume plugin waits in Mount. The case has to remove the container."""
        wait, place = self._wait, {"Mountpoint": str(scratch())}
        replies = {
            "/Plugin.Activate": {"Implements": ["VolumeDriver"]},
            "/VolumeDriver.Capabilities": {"Capabilities": {"Scope": "local"}},
            "/VolumeDriver.Get": {"Volume": {"Name": "archive", **place}},
        }

        class Plugin(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                self.rfile.read(int(self.headers["Content-Length"] or 0))
                if self.path == "/VolumeDriver.Mount":
                    run("sh", "-c", wait, seconds=600)
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(replies.get(self.path, place)).encode())

            def log_message(self, *_: object) -> None:
                pass

        address = Path("/run/docker/plugins/gated.sock")
        server = socketserver.ThreadingUnixStreamServer(str(address), Plugin)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for step in (address.unlink, server.server_close, server.shutdown):
            defer(step)
        docker("volume", "create", "--driver", "gated", "archive")
        defer(docker, "volume", "rm", "archive")
        return ("-v", "archive:/archive:nocopy")


def _install(program: Path, script: str) -> None:
    program.write_text(f"#!/bin/sh\nPATH=/usr/sbin:/usr/bin\n{script}\n")
    program.chmod(0o755)
