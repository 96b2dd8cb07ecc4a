"""The API server. kubectl takes seconds in an emulated guest, so it runs only where a user would run it."""

import functools
import http.client
import json
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from rig.system import Json, Result, eventually, note, run

T = TypeVar("T")
OUTSIDE = "10.0.2.100"
"""QEMU leads two of its ports to the API server and to Prometheus."""
PORT = 6443
CLIENT_ENV = {"KUBECONFIG": "/job/kubeconfig", "PATH": "/job/bin:/usr/bin", "GOGC": "400"}


@functools.cache
def facts() -> Json:
    """What xtask tells of the cluster."""
    return json.loads(Path("/job/cluster.json").read_text())


def patiently(probe: Callable[[], T | None]) -> T:
    """`eventually`, for what passes through kubelet, Prometheus or a default grace."""
    return eventually(probe, 360, pause=2)


def ask(verb: str, path: str, body: Json, token: str) -> tuple[int, Json]:
    """`path` starts with a slash, or else is in the core API."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname = False
    tls.verify_mode = ssl.CERT_NONE
    kind = "strategic-merge-patch+json" if verb == "PATCH" else "json"
    headers = {"Authorization": f"Bearer {token}", "Content-Type": f"application/{kind}"}
    connection = http.client.HTTPSConnection(OUTSIDE, PORT, timeout=120, context=tls)
    try:
        target = path if path.startswith("/") else f"/api/v1/{path}"
        connection.request(verb, target, body and json.dumps(body), headers)
        response = connection.getresponse()
        is_json = response.getheader("Content-Type") == "application/json"
        return response.status, json.load(response) if is_json else response.read()
    finally:
        connection.close()


def call(verb: str, path: str, body: Json = None) -> Json:
    """As the administrator."""
    status, reply = ask(verb, path, body, facts()["token"])
    if verb != "GET":
        note(f"{verb} {path} {body!r:.150} => {status}")
    assert status < 300, reply
    return reply


def get(path: str) -> Json:
    return call("GET", path)


def is_ready(node_or_pod: Json) -> bool:
    conditions = node_or_pod["status"].get("conditions", [])
    return any(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions)


def kubectl(arguments: str, status: int | None = 0) -> Result:
    return run("/job/bin/kubectl", *arguments.split(), status=status, env=CLIENT_ENV, seconds=600)


def helm(arguments: str) -> str:
    return run("/job/bin/helm", "--namespace=portleak", *arguments.split(), env=CLIENT_ENV, seconds=600).out
