"""Ports that real Docker refuses from its own records. Each case ends with the fix that portleak gives."""

import shutil
import signal
from collections.abc import Mapping
from pathlib import Path

from rig import bolt, net
from rig.agent import Agent, Cli
from rig.catalog import OTHER_HOSTS, SYSTEMD, case
from rig.engines import Container, Docker
from rig.judge import Leak, engine_agent, patient_agent
from rig.system import Json, defer, eventually, has_exited, run, send_signal, sh

PORT = 8443
DATA = Path("/var/lib/docker")
STORE = DATA / "network/files/local-kv.db"
NO_PROXY = {"userland-proxy": False}
ALL_DOCKERS = (SYSTEMD, OTHER_HOSTS[0], OTHER_HOSTS[2])


def is_refused(docker: Docker) -> bool:
    tried = docker("run", "--rm", "-p", f"{PORT}:80", "busybox", "true", status=None)
    assert tried.status == 0 or "port is already allocated" in tried.err, tried
    return tried.status != 0


def on_own_network(docker: Docker, agent: Agent) -> Container:
    docker("network", "create", "shopnet")
    defer(run, "docker", "network", "rm", "shopnet", status=None)
    portal = docker.publish("portal", PORT, "--network", "shopnet")
    agent.knows(PORT, portal.id, "portal")
    return portal


def forget(docker: Docker, container: Container, *records: str) -> None:
    """An unclean stop, after which Docker has lost the container, and these kinds of its network records."""
    init, daemon = docker.init_pid(container), docker.daemon_pid
    namespace = docker.inspect(container, ".NetworkSettings.SandboxKey")
    send_signal(signal.SIGSTOP, daemon)
    send_signal(signal.SIGKILL, init, *net.held_by(PORT, "docker-proxy"))
    shutil.rmtree(DATA / "containers" / container.id)
    docker.forget(container)
    marks = {"sandbox": container.id, "endpoint": f'"name":"{container.name}"'}
    stored = bolt.read(STORE)
    for kind in records:
        (lost,) = (
            key for key in stored if f"/{kind}/".encode() in key and marks[kind].encode() in stored[key]
        )
        del stored[lost]
    bolt.write(STORE, stored)
    sh(f"umount -l {namespace}; rm {namespace}")
    send_signal(signal.SIGKILL, daemon)
    eventually(lambda: has_exited(daemon) and docker.daemon_pid != daemon, 120)
    run("systemctl", "start", "docker")


def clear_the_kernel() -> None:
    """What people try first."""
    send_signal(signal.SIGKILL, *net.held_by(PORT, "docker-proxy"))
    sh(f"iptables -t nat -S DOCKER | sed -n '/--dport {PORT} /s/^-A/-D/p' | xargs -rL1 iptables -t nat")


def refusal_for_record(cli: Cli) -> Json:
    def has_record() -> bool:
        return any(claim["type"] == "reservation" for claim in cli.only_leak()["claims"])

    eventually(has_record)
    # The proxy that dockerd has restored may at first be a starting container's, which is another refusal.
    eventually(lambda: not cli.json("scan", status=1)["releasing"])
    report = cli.json("reclaim", PORT, "--yes", status=1)
    assert report["outcome"] == "refused"
    assert not cli.only_leak()["remedy"]["reclaimable"]
    assert "disconnect" not in cli.text("why", PORT, status=1).out
    return report["ports"][0]["refusal"]


def apply(refusal: Json, docker: Docker, agent: Agent) -> None:
    assert is_refused(docker)
    for command in refusal["commands"]:
        sh(f"systemctl reset-failed; {command}")
    assert not is_refused(docker)
    eventually(agent.finds_nothing)


def binding_alone(config: Mapping[str, object]) -> None:
    docker, agent = Docker(config), engine_agent()
    portal = on_own_network(docker, agent)
    forget(docker, portal, "sandbox", "endpoint")
    agent.webhook.wait_for("firing", PORT)
    Leak(agent, "orphaned_proxy", PORT, portal, lambda: net.holders(PORT)).is_found()
    refusal = refusal_for_record(agent)
    assert "shopnet" in refusal["instead"] and "network rm" in agent.only_leak()["remedy"]["summary"]
    assert net.holders(PORT)
    # On a slow guest, the rule was a leak of its own while Docker was down.
    eventually(lambda: agent.webhook.history()[-1] == ("firing", PORT))
    told = agent.webhook.history()

    if not config:
        clear_the_kernel()
        eventually(lambda: agent.only_leak()["kind"] == "engine_reservation")
        assert agent.only_leak()["owner"]["name"] == "portal"
        assert agent.metric("portleak_leaks", kind="engine_reservation") == 1
        assert Cli().only_leak()["kind"] == "engine_reservation"
        assert Cli().json("why", PORT, status=1)["verdict"] == "leaked"
    assert refusal_for_record(Cli()) == refusal
    Cli().text("wait", PORT, "--timeout", 0, status=1)
    apply(refusal, docker, agent)
    eventually(lambda: agent.webhook.history() == [*told, ("resolved", PORT)])


@case(SYSTEMD, wide=ALL_DOCKERS[1:])
def docker_binding_outlives_container() -> None:
    """Only the bridge driver's record is left, and every start of dockerd takes the port again."""
    binding_alone({})


@case(wide=ALL_DOCKERS)
def docker_binding_without_proxy() -> None:
    binding_alone(NO_PROXY)


@case(wide=ALL_DOCKERS)
def docker_port_only_in_memory() -> None:
    """With the endpoint left too, dockerd restores the binding and then deletes both records."""
    docker, agent = Docker(), engine_agent()
    portal = on_own_network(docker, agent)
    forget(docker, portal, "sandbox")
    agent.webhook.wait_for("firing", PORT)
    refusal = refusal_for_record(agent)
    assert refusal == refusal_for_record(Cli())
    assert refusal["commands"] == ["systemctl restart docker"]

    clear_the_kernel()
    agent.crash()
    agent.start()
    eventually(lambda: agent.only_leak()["kind"] == "engine_reservation")
    assert agent.only_leak()["owner"]["id"] == portal.id
    apply(refusal, docker, agent)


@case(wide=ALL_DOCKERS)
def docker_port_only_in_memory_without_proxy() -> None:
    """Docker 28 leaves only the rule in the kernel, and still refuses the port."""
    docker, agent = Docker(NO_PROXY), engine_agent()
    portal = on_own_network(docker, agent)
    forget(docker, portal, "sandbox")
    assert agent.webhook.wait_for("firing", PORT)["leak"]["owner"]["id"] == portal.id
    apply(refusal_for_record(agent), docker, agent)


@case(wide=ALL_DOCKERS)
def docker_restarted_and_not_yet_heard() -> None:
    """The rule is all that shows the port in Docker's memory, so it has to stay until Docker has answered."""
    docker, agent = Docker(NO_PROXY), engine_agent()
    portal = on_own_network(docker, agent)
    send_signal(signal.SIGSTOP, agent.process.pid)
    defer(send_signal, signal.SIGCONT, agent.process.pid)
    forget(docker, portal, "sandbox")
    docker.freeze()
    send_signal(signal.SIGCONT, agent.process.pid)
    agent.webhook.wait_for("firing", PORT)
    report = agent.json("reclaim", PORT, "--yes", status=None)
    assert report["outcome"] == "refused"
    assert f"--dport {PORT} " in sh("iptables -t nat -S DOCKER").out
    docker.thaw()
    apply(refusal_for_record(agent), docker, agent)


@case(wide=ALL_DOCKERS)
def docker_binding_on_default_bridge() -> None:
    """dockerd keeps its default network over a restart only if live restore has kept a container on."""
    docker, agent = Docker({"live-restore": True}), engine_agent()
    docker.start("neighbour", "exec sleep 1000", "--stop-signal", "KILL")
    portal = docker.publish("portal", PORT)
    agent.knows(PORT, portal.id, "portal")
    forget(docker, portal, "sandbox", "endpoint")
    agent.webhook.wait_for("firing", PORT)
    refusal = refusal_for_record(agent)
    assert refusal["would_stop"] == "its 1 running container"
    docker.service("restart")
    apply(refusal, docker, agent)


@case(wide=ALL_DOCKERS)
def docker_has_not_noticed_the_death() -> None:
    """The shim hangs, so Docker answers and lists a dead container. Ending its proxies frees nothing."""
    docker, agent = Docker(), engine_agent()
    portal = docker.publish("portal", PORT)
    agent.knows(PORT, portal.id, "portal")
    init = docker.init_pid(portal)
    shim = int(run("ps", "-o", "ppid=", init).out)
    # Frozen, because for a shim that is only stopped the advice is to let it go on.
    freezer = Path(run("findmnt", "-n", "-t", "cgroup2", "-o", "TARGET").out.strip(), "hung")
    sh(f"mkdir -p {freezer}; echo {shim} > {freezer}/cgroup.procs; echo 1 > {freezer}/cgroup.freeze")
    send_signal(signal.SIGKILL, init)
    agent.webhook.wait_for("firing", PORT)

    said = agent.text("reclaim", PORT, "--yes", status=1).out
    assert "is free" not in said and f"docker rm -f {portal.id[:12]}" in " ".join(said.split())
    assert not net.holders(PORT) and is_refused(docker)
    assert agent.only_leak()["kind"] == "engine_reservation"
    (freezer / "cgroup.freeze").write_text("0")
    eventually(agent.finds_nothing)
    assert not is_refused(docker)


@case(SYSTEMD, wide=ALL_DOCKERS[1:])
def why_shows_a_refused_run_and_blames_no_clean_exit() -> None:
    docker, agent = Docker(), patient_agent()
    port = 8444
    web = docker.start("web", "exec sleep 1000", "--rm", "-p", f"{port}:80")
    agent.knows(port, web.id, "web")
    docker.refuse("second", "-p", f"{port}:80")
    for cli in (agent, Cli()):
        (refused,) = cli.json("why", port)["conflicts"]
        assert (refused["refused_by"], refused["container"]["name"]) == ("docker", "second")
        assert refused["blocker"]["owner"]["id"] == web.id
    assert "Docker would not start container second" in agent.text("why", port).out

    docker.remove(web)
    for free in (port, port + 1):
        story = agent.json("why", free)
        assert (story["verdict"], story["notes"]) == ("free", [])
