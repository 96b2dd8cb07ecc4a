"""A stand-in for the Kubernetes API server, which can hang and refuse. rig/kubernetes has the real one."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from rig.system import Json, defer
from rig.tls import self_signed

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
PORT = 6443
ENV = {
    "KUBERNETES_SERVICE_HOST": "127.0.0.1",
    "KUBERNETES_SERVICE_PORT": str(PORT),
    "PORTLEAK_KUBERNETES_EVENTS": "enabled",
    "PORTLEAK_NODE_CONDITION": "enabled",
}


def pod(name: str, host_port: int | None = None) -> Json:
    """About as long as a real one."""
    return {
        "metadata": {"name": name, "namespace": "shop", "uid": name, "annotations": {"filler": "x" * 6000}},
        "spec": {"containers": [{"ports": [{"hostPort": host_port}]}]},
        "status": {"phase": "Running"},
    }


class ApiServer:
    def __init__(self, pods: list[Json]):
        self.events: list[Json] = []
        self.refusal: int | None = None
        self.answers = threading.Event()
        self.answers.set()
        ACCOUNT.mkdir(parents=True)
        defer(lambda: shutil.rmtree(ACCOUNT))
        (ACCOUNT / "token").write_text("token")
        api, listing = self, json.dumps({"items": pods}).encode()

        class Handler(BaseHTTPRequestHandler):
            def answer(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if not api.answers.is_set():
                    api.answers.wait()
                    return
                status = api.refusal or (200 if self.headers["Authorization"] == "Bearer token" else 401)
                if status == 200 and self.command == "POST" and "dryRun" not in self.path:
                    api.events.append(json.loads(body))
                reply = listing if status == 200 and self.command == "GET" else b"{}"
                self.send_response(status)
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            do_GET = do_POST = do_PATCH = answer

            def log_message(self, *_: object) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", PORT), Handler)
        server.socket = self_signed(ACCOUNT / "ca.crt").wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for undo in (server.server_close, server.shutdown, self.answers.set):
            defer(undo)

    def told(self) -> set[tuple[str, str]]:
        """The reason and the object's name of each Event so far."""
        return {(event["reason"], event["involvedObject"]["name"]) for event in self.events}
