"""`why` on the Kubernetes node: a hostPort, and Services under each mode of kube-proxy."""

from cases.kubernetes import on_newest
from rig import clients, net
from rig.agent import Cli
from rig.clients import NEIGHBOUR, Asker
from rig.kubernetes import api, node, pods
from rig.kubernetes.api import kubectl, patiently
from rig.kubernetes.deployment import Chart
from rig.kubernetes.pods import Pod
from rig.processes import Process
from rig.system import defer


def service(name: str, node_port: int, *backends: tuple[str, int]) -> None:
    spec = {"type": "NodePort", "ports": [{"port": 80, "nodePort": node_port}]}
    api.call("POST", "namespaces/shop/services", {"metadata": {"name": name}, "spec": spec})
    defer(api.call, "DELETE", f"namespaces/shop/services/{name}")
    for address, port in backends:
        body = {
            "metadata": {"name": f"{name}-{address}-{port}", "labels": {"kubernetes.io/service-name": name}},
            "addressType": "IPv4",
            "endpoints": [{"addresses": [address], "nodeName": node.NAME}],
            "ports": [{"port": port}],
        }
        api.call("POST", SLICES, body)
    defer(api.call, "DELETE", SLICES)


SLICES = "/apis/discovery.k8s.io/v1/namespaces/shop/endpointslices"


def services_are_followed(mode: str, web: Pod, other: Pod) -> None:
    node.switch_proxy(mode)
    cli = Cli()
    patiently(lambda: node.answer(30081) in (web.name, other.name))
    for client in (NEIGHBOUR, "host"):
        path = Asker(cli, 30081, client, node.ADDRESS).is_("served")
        assert {backend["reaches"]["owner"]["pod"] for backend in path["backends"]} == {web.name, other.name}
        assert path["service"] == "shop/both" or mode == "ipvs", path
    assert Asker(cli, web.port, to=node.ADDRESS).is_("served")["rule"]["writer"] == "CNI"

    listed = {it["port"] for it in cli.json("exposed", "--from", NEIGHBOUR, status=None)["exposed"]}
    assert listed >= {30081, 30083, web.port} and 30082 not in listed, listed

    # The node's own daemon has this port too.
    empty = Asker(cli, 30082, to=node.ADDRESS)
    if mode == "ipvs":
        empty.is_("refused", "no_listener", ["has no backend"])
    else:
        empty.is_("refused", "filtered", ["Service shop/empty" if mode == "iptables" else "kube-proxy"])
    half = Asker(cli, 30083, to=node.ADDRESS)
    assert {half.gets() for _ in range(20)} == {"served", "refused"}
    path = half.path()
    assert (path["outcome"], path["cause"]) == ("depends", "wrong_port"), path


@on_newest
def each_mode_of_kube_proxy_is_followed() -> None:
    node.prepare()
    chart = Chart()
    clients.plug_in_outside(is_default=False)
    defer(node.switch_proxy, "iptables")
    web, other = Pod("web", 8401), Pod("other", 8402)
    Process(lambda: net.serve(net.listener(30082), "daemon"))
    service("both", 30081, (web.ready(), 80), (other.ready(), 80))
    service("empty", 30082)
    service("half", 30083, (web.ready(), 80), (other.ready(), 81))
    for mode in ("iptables", "nftables", "ipvs"):
        services_are_followed(mode, web, other)
    chart.ready_pod()
    said = " ".join(kubectl(f"portleak why 30082 --from {NEIGHBOUR}").out.split())
    assert "has no backend" in said, said
    rows = kubectl("portleak exposed --allow 8000,30081", status=1).out.splitlines()
    assert any("8401/tcp" in row and "shop/web" in row and "not allowed" in row for row in rows), rows
    pods.delete_all()
