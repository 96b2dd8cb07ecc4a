"""The chart and the plugin on a real node, with the default graces, and Prometheus watching."""

import signal
import time
from pathlib import Path

from rig import net
from rig.agent import Agent
from rig.catalog import Guest, case
from rig.kubernetes import api, monitoring, node, pods
from rig.kubernetes.api import kubectl, patiently
from rig.kubernetes.deployment import DAEMON_SET, PODS, Chart, Deployment, Manifest
from rig.kubernetes.engines import CNI_CONFIG, Containerd, engine
from rig.kubernetes.pods import Pod
from rig.system import Json, defer, run, send_signal, throughout

NEWEST = Guest(extra="kubernetes")
DOCKERSHIM = Guest("5.10", cgroups="hybrid", docker="20.10", extra="kubernetes-1.17")
on_newest = case(wide=[NEWEST], seconds=1800)
on_dockershim = case(wide=[DOCKERSHIM], seconds=1800)
on_both = case(wide=[NEWEST, DOCKERSHIM], seconds=1800)

EVENTS = "events.enabled=true,events.nodeCondition=true"
LONGEST_GRACE = 60 + 15
"""The chart's forward grace and interval: by then a false alarm would have gone off."""


def installed(*values: str) -> Chart:
    node.prepare()
    return Chart(*values)


def paged(alert: str, pod: Pod) -> str:
    """Waits for this alert about this pod's port, and returns its description."""
    description: str = monitoring.page(alert, pod.port)["annotations"]["description"]
    assert description.startswith(
        f"Port {pod.port}/tcp on {node.NAME} was left behind by pod shop/{pod.name}"
    )
    return description


def described(what: str, *words: str) -> None:
    """Waits until `kubectl describe` has a line with all of these words."""

    def has_the_line() -> bool:
        lines = kubectl(f"-n shop describe {what}").out.splitlines()
        return any(all(word in line for word in words) for line in lines)

    patiently(has_the_line)


def plugin_says(arguments: str, status: int, *words: str) -> bool:
    result = kubectl(f"portleak {arguments}", status)
    said = " ".join((result.out + result.err).split())
    assert all(word in said for word in words), said
    return True


def blocked_pod(chart: Chart, app: str, port: int) -> tuple[Pod, Pod]:
    """APP-0 leaves its port behind, and then APP-1 asks for it."""
    dead = Pod(f"{app}-0", port)
    chart.knows(dead)
    engine().spoil_teardown(dead.name, port)
    dead.delete()
    return dead, Pod(f"{app}-1", port)


@on_newest
def the_agent_becomes_ready_on_a_node_without_cni() -> None:
    def node_lacks_cni() -> bool:
        found = api.get(f"nodes/{node.NAME}")
        return not api.is_ready(found) and "cni plugin not initialized" in str(found["status"]["conditions"])

    node.prepare()
    CNI_CONFIG.unlink()
    patiently(node_lacks_cni)
    chart = Chart("dashboards.enabled=true")
    assert node_lacks_cni()
    assert "serviceAccountToken" not in str(chart.pod()["spec"]["volumes"])
    assert not chart.may_kill()
    chart.sees_everything()


@on_dockershim
def the_agent_sees_everything_under_a_pod_security_policy() -> None:
    chart = installed()
    assert chart.pod()["metadata"]["annotations"]["kubernetes.io/psp"] == "portleak"
    kubectl(
        "auth can-i use podsecuritypolicy/portleak -n portleak --as system:serviceaccount:portleak:portleak"
    )
    assert "-token-" not in str(chart.pod()["spec"]["volumes"])
    chart.sees_everything()


@on_both
def healthy_listeners_and_pods_raise_nothing() -> None:
    chart = installed()
    web = Pod("web", 8080)
    crashing = [Pod("flaky", 8081, crashes=True), Pod("flaky-host", 8082, host_network=True, crashes=True)]
    spec = {"type": "NodePort", "selector": {"name": "web"}, "ports": [{"port": 80, "nodePort": 30080}]}
    api.call("POST", "namespaces/shop/services", {"metadata": {"name": "web"}, "spec": spec})
    defer(api.call, "DELETE", "namespaces/shop/services/web")
    web.answers()
    graces_end = time.monotonic() + LONGEST_GRACE
    patiently(lambda: node.answer(30080) == "web")
    patiently(lambda: all(pod.restarts() >= 2 for pod in crashing))
    throughout(lambda: not monitoring.pages("firing"), graces_end - time.monotonic())

    # Silence means something only if the agent has these ports in sight.
    claims = chart.exec("ports -o json").json["ports"]
    seen = {(claim["port"], claim["state"], (claim["owner"] or {}).get("pod")) for claim in claims}
    assert seen >= {(8080, "healthy", "web"), (8081, "healthy", "flaky")}
    assert seen >= {(port, "healthy", None) for port in node.LISTENERS}

    pods.delete_all()
    patiently(lambda: all(node.is_free(pod.port) for pod in (web, *crashing)))
    chart.has_raised_nothing()


@on_newest
def two_leaks_page_worsen_outlast_the_agent_and_resolve() -> None:
    chart = installed()
    gateway = Pod("gateway", 8101, host_network=True)
    checkout = Pod("checkout", 8102)
    gateway.answers()
    checkout.answers()
    Containerd().rename_pod_network("renamed", first_address=checkout.ready())
    keeper = node.take_listener(gateway.port)
    pods.delete_all()
    assert net.holders(gateway.port) and net.dnat_rules(checkout.port)
    for pod, kind in ((gateway, "inherited_socket"), (checkout, "stale_forward")):
        description = paged("PortLeaked", pod)
        assert kind in description
        # Do what the page says. `why` ends with 1 when the port is leaked.
        assert pod.name in kubectl(description.split("Next: kubectl ")[1], status=1).out

    assert net.is_taken(gateway.port)
    stranger = Pod("stranger", 8103)
    stranger.ready()  # with the address that checkout had
    successor = Pod("successor", checkout.port)
    successor.ready()
    patiently(lambda: node.answer(successor.port) == stranger.name)
    alerts = [
        (alert, pod) for alert in ("PortLeaked", "PortLeakBlocksWorkload") for pod in (gateway, checkout)
    ]
    alerts.append(("PortLeakMisroutesTraffic", checkout))
    for alert, pod in alerts:
        paged(alert, pod)

    refusal = chart.exec(f"reclaim {checkout.port} --yes", status=None)
    assert refusal.status != 0 and "reclaim.enabled" in refusal.out + refusal.err
    assert node.answer(successor.port) == stranger.name
    allow_reclaim_during_two_leaks(chart)

    chart.exec(f"reclaim {checkout.port} --yes")
    successor.answers()
    stranger.answers()
    keeper.kill()  # `reclaim` never ends a process of the node
    for alert, pod in alerts:
        monitoring.page(alert, pod.port, "resolved")


def allow_reclaim_during_two_leaks(chart: Chart) -> None:
    """That replaces the agent. The leaks keep their owners and start times, and no alert lapses."""

    def leaks(pod: str) -> set[str]:
        series = monitoring.holds(f"""
            max by (port, owner_namespace, owner_pod, owner_container) (portleak_leak_info{{pod="{pod}"}}
            * on (port) group_left () portleak_leak_start_timestamp_seconds{{pod="{pod}"}})
        """)
        return {f"{leak['metric']} since {leak['value'][1]}" for leak in series}

    before = leaks(chart.ready_pod())
    new = chart.upgrade("reclaim.enabled=true")
    assert len(before) == 2 and leaks(new) == before
    assert chart.may_kill()
    # By the time the rules have seen the new pod, an alert that had lapsed would have been resolved.
    patiently(
        lambda: monitoring.holds(f'count(portleak:leak_info:last_known{{pod="{new}"}} offset 15s) == 2')
    )
    assert not monitoring.pages("resolved")


@on_newest
def a_live_pod_that_loses_its_rule_pages() -> None:
    chart = installed()
    web = Pod("web", 8104)
    chart.knows(web)
    node.drop_jump(web.port)
    page = monitoring.page("PublishedPortUnreachable", web.port)
    assert "does not reach pod shop/web (lost_forward)" in str(page)
    web.delete()
    monitoring.page("PublishedPortUnreachable", web.port, "resolved")


@on_both
def a_blocked_pod_is_told_and_the_plugin_frees_its_port() -> None:
    chart = installed(
        EVENTS, "reclaim.enabled=true", "plugin.readers[0].kind=User,plugin.readers[0].name=reader"
    )
    chart.sees_everything()
    described("nodes", "HostPortLeaked", "False")
    dead, stuck = blocked_pod(chart, "web", 80)

    assert engine().leak in paged("PortLeaked", dead)
    advice = "kubectl portleak reclaim 80/tcp --node worker-1 --yes"
    described("pod web-1", "HostPortBlocked", "pod shop/web-0, which is dead", advice)
    described("nodes", "Warning", "HostPortLeaked", "shop/web-0")
    described("nodes", "HostPortLeaked", "True", "80/tcp")
    labels = monitoring.page("PodBlockedByLeakedPort", 80)["labels"]
    assert labels["namespace"] == "shop" and labels["blocked_pod"] == stuck.name
    assert node.answer(80) != stuck.name
    a_reader_finds_the_leak()
    assert net.get(Agent.http_port, "/ask/c2Nhbg", node.ADDRESS, 30)[0] == 403, "it answers without the key"
    chart.ready_pod()

    engine_before = engine().pid()
    plugin_says("reclaim pod/web-1 -n shop --yes", 0, "Done")
    stuck.answers()
    assert engine().pid() == engine_before
    described("nodes", "Normal", "HostPortReleased", "shop/web-0")
    described("nodes", "HostPortLeaked", "False")
    plugin_says("history 80", 0, "shop/web-0", "leaked", "reclaim", "shop/web-1")
    plugin_says("scan", 0, "No leaks on 1 node")


def a_reader_finds_the_leak() -> None:
    kubectl("-n shop create role team --verb=get --resource=pods")
    kubectl("-n shop create rolebinding team --role=team --user=reader")
    defer(kubectl, "-n shop delete role,rolebinding team")
    with node.one_without_agent() as other:
        blind = f"Blind: {other}: it has no agent"
        found = ("worker-1 80/tcp", "shop/web-0", "blocks shop/web-1", blind)
        patiently(lambda: plugin_says("scan --as reader", 1, *found))
        # If kubelet has tried to start web-0 again, that counts as blocked until the next list of pods.
        story = ("pod shop/web-0, which is dead", "Blocks pod shop/web-1")
        patiently(lambda: plugin_says("why pod/web-1 -n shop --as reader", 1, *story))
        plugin_says("why 81 --as reader", 3, "It is free on 1 node", blind)
        plugin_says("ports 8000 --node worker-1 -o json --as reader", 0, '"port": 8000', '"blind": []')
        plugin_says("reclaim 80 --node worker-1 --as reader", 0, "Step 1", "Nothing has been changed")
        plugin_says("reclaim 80 --node worker-1 --yes --as reader", 1, "cannot reclaim", "pods/exec")
        plugin_says("scan --as stranger", 2, "forbidden")


@on_newest
def the_agent_writes_only_for_its_own_node() -> None:
    def event(host: str, about: str) -> Json:
        return {
            "metadata": {"generateName": "test-"},
            "involvedObject": {"kind": "Node", "name": about},
            "source": {"component": "portleak", "host": host},
        }

    def condition(kind: str) -> Json:
        return {"status": {"conditions": [{"type": kind, "status": "False"}]}}

    chart = installed(EVENTS)
    token = Path(f"/proc/{chart.pid()}/root/var/run/secrets/kubernetes.io/serviceaccount/token").read_text()
    own = node.NAME
    with node.one_without_agent() as other:
        for verb, path, body, status in (
            ("POST", "namespaces/default/events", event(own, own), 201),
            ("POST", "namespaces/default/events", event(other, other), 422),
            ("POST", "namespaces/default/events", event(own, other), 422),
            ("PATCH", f"nodes/{own}/status", condition("HostPortLeaked"), 200),
            ("PATCH", f"nodes/{other}/status", condition("HostPortLeaked"), 422),
            ("PATCH", f"nodes/{own}/status", condition("Ready"), 422),
            ("PATCH", f"nodes/{own}/status", {"metadata": {"labels": {"a": "b"}}}, 422),
            ("GET", "secrets", None, 403),
        ):
            answer = api.ask(verb, f"{path}?dryRun=All", body, token)
            assert answer[0] == status


@on_both
def an_api_server_out_of_reach_shows_and_delays_nothing() -> None:
    chart = installed(EVENTS)
    chart.sees_everything()
    # Only the agent uses the Service.
    cut_off = ("OUTPUT", "-t", "raw", "-d", node.API_SERVICE, "-j", "DROP")
    run("iptables", "-I", *cut_off)
    assert "FAIL  kubernetes" in chart.exec("doctor", status=1).out
    asked = time.monotonic()
    chart.exec("scan")
    assert time.monotonic() - asked < 60
    run("iptables", "-D", *cut_off)
    chart.sees_everything()


@on_both
def automatic_reclaim_waits_while_paused_and_then_heals_the_node() -> None:
    node.prepare()
    kubectl("-n portleak create configmap portleak-pause --from-literal=paused=yes")
    chart = Chart(EVENTS, "autoReclaim.mode=on,autoReclaim.delay=20s")
    agent = chart.ready_pod()
    _, stuck = blocked_pod(chart, "api", 8443)
    described("nodes", "HostPortNotReclaimed", "shop/api-0", "paused")

    kubectl("-n portleak delete configmap portleak-pause")
    stuck.answers()
    described("pod api-1", "HostPortReclaimed", "shop/api-0")
    patiently(lambda: monitoring.holds('portleak_auto_reclaims_total{outcome="done"} == 1'))
    assert chart.ready_pod() == agent, "the pause took a rollout"


@on_newest
def a_hung_containerd_is_a_blind_spot_and_no_leak() -> None:
    chart = installed()
    chart.sees_everything()
    hang_containerd_until_it_shows()
    # The new containerd has a new socket, which the agent must find without a restart of its own.
    chart.sees_everything()
    chart.has_raised_nothing()


def hang_containerd_until_it_shows() -> None:
    hung = engine().pid()
    send_signal(signal.SIGSTOP, hung)
    patiently(lambda: monitoring.holds('ALERTS{alertname="PortleakSourceDown", source="cri"}'))
    send_signal(signal.SIGKILL, hung)
    run("systemctl", "restart", "containerd")


class Witness(Agent):
    """An agent outside Kubernetes, which is still there when the last pod has gone."""

    http_port = 19700


def tear_everything_down(deployment: Deployment) -> None:
    """First every pod goes, and the DaemonSet starts an agent amid the ruins. Then the rest goes."""
    workloads = [Pod("cart", 8201), Pod("search", 8202), Pod("cache", 8203, host_network=True)]
    witness = Witness("--listen", f"127.0.0.1:{Witness.http_port}", grace=10, forward_grace=60)
    for pod in workloads:
        pod.answers()

    api.call("DELETE", PODS)
    pods.delete_all()
    patiently(lambda: all(node.is_free(pod.port) for pod in workloads))
    deployment.has_raised_nothing()

    api.call("DELETE", DAEMON_SET)
    node.stop()
    defer(node.start)
    witness.stays_quiet(LONGEST_GRACE)


@on_newest
def the_plain_manifest_works_and_a_teardown_raises_nothing() -> None:
    node.prepare()
    manifest = Manifest()
    manifest.sees_everything()
    tear_everything_down(manifest)


@on_dockershim
def without_qos_cgroups_a_teardown_raises_nothing() -> None:
    node.prepare()
    # kubelet has to have no pods while it changes where it puts them.
    node.stop()
    node.start("--cgroups-per-qos=false --enforce-node-allocatable=")
    chart = Chart()
    chart.sees_everything()
    assert "kubepods" not in Path(f"/proc/{chart.pid()}/cgroup").read_text()
    tear_everything_down(chart)
