"""The chart and the plugin in clusters that are managed, rendered into, or reached through something else."""

import base64
import contextlib
import http.server
import json
import signal
import ssl
import threading
from collections.abc import Iterator
from pathlib import Path

from cases.kubernetes import installed, on_both, on_newest, plugin_says
from rig import net
from rig.agent import HTTP_PORT
from rig.kubernetes import api, node
from rig.kubernetes.api import kubectl, patiently
from rig.kubernetes.deployment import CHART, DAEMON_SET, PODS, Manifest
from rig.system import Background, Json, defer, eventually, run, scratch, send_signal

READERS = "plugin.readers[0].kind=User,plugin.readers[0].name=reader"
LINUX = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@on_newest
def rendered_for_argo_cd_on_gke_beside_fargate() -> None:
    node.prepare()
    virtual = {"eks.amazonaws.com/compute-type": "fargate", "type": "virtual-kubelet"}
    for label, name in virtual.items():
        spec = {"taints": [{"key": label, "value": name, "effect": "NoSchedule"}]}
        api.call(
            "POST", "nodes", {"metadata": {"name": name, "labels": {**LINUX, label: name}}, "spec": spec}
        )
        defer(api.call, "DELETE", f"nodes/{name}")
    rendered = scratch() / "rendered.yaml"
    values = "--kube-version=1.34.0 --set=priorityClassName=system-node-critical"
    rendered.write_text(api.helm(f"template portleak {CHART} {values}"))
    Manifest(str(rendered))
    assert api.get(DAEMON_SET)["status"]["desiredNumberScheduled"] == 1

    defer(kubectl, "-n portleak delete secret portleak-read-key")
    assert "one has been made" in kubectl("portleak scan", status=None).err
    patiently(lambda: plugin_says("scan", 0, "No leaks on 1 node"))
    key = api.get("namespaces/portleak/secrets/portleak-read-key")["data"]
    kubectl(f"apply -f {rendered}")
    assert api.get("namespaces/portleak/secrets/portleak-read-key")["data"] == key


@contextlib.contextmanager
def second_agent(first: Json) -> Iterator[str]:
    """On another address of this machine, for a Node of its own. The agents' Service does not lead to it."""
    name, address, home = "worker-2", "10.0.2.16", scratch()
    run("ip", "address", "add", f"{address}/32", "dev", "lo")
    secret = api.get("namespaces/portleak/secrets/portleak-read-key")
    (home / "key").write_bytes(base64.b64decode(secret["data"]["key"]))
    flags = ("--listen", f"{address}:{HTTP_PORT}", "--node-name", name, "--state-dir", home / "state")
    settings = {"PORTLEAK_READ_KEY_FILE": f"{home}/key", "PORTLEAK_HISTORY_DIR": "off"}
    agent = Background("portleak", "run", *flags, env=settings)
    eventually(lambda: net.get(HTTP_PORT, "/readyz", address)[0] == 200)
    metadata = {"name": "portleak-second", "generateName": "portleak-"}
    labels = {"app.kubernetes.io/name": "portleak"}
    spec = {**first["spec"], "nodeName": name, "affinity": None}
    api.call("POST", "nodes", {"metadata": {"name": name, "labels": {**LINUX, "kubernetes.io/arch": "none"}}})
    api.call("POST", PODS, {"metadata": {**metadata, "labels": labels}, "spec": spec})
    api.call("PATCH", f"{PODS}/portleak-second/status", {"status": {"phase": "Running", "hostIP": address}})
    yield name
    agent.kill()
    plugin_says("scan --as reader", 3, f"Blind: {name}", "gives no answer")
    api.call("DELETE", f"{PODS}/portleak-second?gracePeriodSeconds=0")
    api.call("DELETE", f"nodes/{name}")
    run("ip", "address", "del", f"{address}/32", "dev", "lo")


@on_both
def a_reader_reaches_every_agent_and_no_other_port() -> None:
    chart = installed(READERS)
    pod = chart.pod()
    start = "get --as reader --raw /api/v1/namespaces/portleak"
    patiently(lambda: kubectl(f"{start}/services/portleak-reader:metrics/proxy/readyz"))
    for way in (f"pods/{pod['metadata']['name']}", "services/portleak-reader"):
        assert "Forbidden" in kubectl(f"{start}/{way}:{node.LISTENERS[0]}/proxy/hostname", status=1).err
    with second_agent(pod) as other:
        patiently(lambda: plugin_says("why 8000 --as reader", 0, f"== {node.NAME}", f"== {other}"))
        report = kubectl(f"portleak scan --node {other} -o json --as reader").json["nodes"][0]["report"]
        assert report["node"] == other


class Gateway(http.server.BaseHTTPRequestHandler):
    """As Rancher and Lens do, it has the cluster under a path."""

    PREFIX = "/k8s/clusters/c-1"

    def do_GET(self) -> None:
        status, answer = 404, b"no such cluster"
        if self.path.startswith(f"{self.PREFIX}/"):
            status, answer = api.ask("GET", self.path.removeprefix(self.PREFIX), None, api.facts()["token"])
        is_raw = isinstance(answer, bytes)
        self.send_response(status)
        self.send_header("Content-Type", "application/octet-stream" if is_raw else "application/json")
        self.end_headers()
        self.wfile.write(answer if is_raw else json.dumps(answer).encode())


@on_both
def the_plugin_works_from_a_pod_and_behind_a_gateway() -> None:
    chart = installed(READERS)
    gateway = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gateway)
    threading.Thread(target=gateway.serve_forever, daemon=True).start()
    defer(gateway.server_close)
    defer(gateway.shutdown)
    config = json.loads(Path(api.CLIENT_ENV["KUBECONFIG"]).read_text())
    config["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{gateway.server_port}{Gateway.PREFIX}"}
    (file := scratch() / "kubeconfig").write_text(json.dumps(config))
    plugin_says(f"scan --kubeconfig {file}", 0, "No leaks on 1 node")

    ACCOUNT.mkdir(parents=True)
    defer(run, "rm", "-r", ACCOUNT)
    (ACCOUNT / "token").write_text(api.facts()["token"])
    (ACCOUNT / "ca.crt").write_text(ssl.get_server_certificate((api.OUTSIDE, api.PORT)))
    server = {"KUBERNETES_SERVICE_HOST": node.API_SERVICE, "KUBERNETES_SERVICE_PORT": "443"}
    in_pod = {**api.CLIENT_ENV, **server, "KUBECONFIG": ""}
    for flags in ((), ("--as", "reader")):
        assert "No leaks on 1 node" in run("/job/bin/kubectl-portleak", "scan", *flags, env=in_pod).out

    send_signal(signal.SIGSTOP, pid := chart.pid())
    plugin_says("scan", 3, f"Blind: {node.NAME}: no answer came within 30s")
    send_signal(signal.SIGCONT, pid)
