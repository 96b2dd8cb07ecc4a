"""`why` names the cause, and what it advises works when it is typed."""

import shutil
import signal
import socket
from pathlib import Path

from rig import net
from rig.advice import follow, words
from rig.agent import Agent, Cli
from rig.catalog import BARE, OTHER_HOSTS, OTHER_KERNELS, SYSTEMD, case
from rig.engines import Docker, RootlessPodman, user_runtime_dir, web_server
from rig.launchers import AS_USER
from rig.second_docker import SecondDocker
from rig.system import Background, Json, defer, eventually, has_exited, run, send_signal, sh


def failed_binds(agent: Agent, port: int) -> list[Json]:
    return [it for it in agent.json("history", port)["entries"] if it["event"] == "failed_bind"]


@case(SYSTEMD, wide=OTHER_HOSTS)
def docker_cannot_give_what_is_asked() -> None:
    docker, agent = Docker(), Agent()
    docker.refuse("far", "-p", "198.51.100.77:8611:80")
    docker.refuse("twice", "-p", "8612:80", "-p", "8612:81")
    docker.network("closed", "172.30.0.0/24", "--internal")
    docker.start("inner", web_server("inner"), "-p", "8613:80", "--network", "closed")
    for subjects, cause, sentence in (
        ((8611, "far"), "no_such_address", "this host did not have that address"),
        ((8612, "twice"), "asked_twice", "collides with itself"),
        ((8613, "inner"), "ignored", "its network closed is internal"),
    ):
        for cli, subject in zip((Cli(), agent), subjects, strict=True):
            story = cli.json("why", subject)
            assert {it["cause"] for it in story["unmet"]} == {cause} and sentence in story["summary"], story
    assert eventually(lambda: failed_binds(agent, 8611))
    assert "does not have" in words(agent.text("wait", "198.51.100.77:8611", "--timeout", "0", status=1))
    waiting = Background(*agent.argv("wait", "198.51.100.77:8611"))
    sh("ip address add 198.51.100.77/32 dev lo")
    defer(sh, "ip address del 198.51.100.77/32 dev lo")
    assert waiting.process.wait(60) == 0
    docker("start", "far")

    docker.publish("first", 8614)
    docker.refuse("second", "-p", "8614:80")
    story = agent.text("why", "second")
    assert words(story).startswith(
        "The container second could not have port 8614/tcp. Port 8614/tcp is in use by"
    )
    eventually(lambda: "second" in agent.text("history", 8614).out)


@case(SYSTEMD)
def a_free_port_says_who_had_it_last() -> None:
    docker, agent = Docker(), Agent()
    script = "httpd -p 80 -h /www; until [ -e /end ]; do sleep 1; done; exit 3"
    crashing = docker.start("crashing", script, "-p", "8615:80")
    agent.knows(8615, crashing.id, "crashing")
    docker("exec", "crashing", "touch", "/end")
    for cli in (agent, Cli()):
        eventually(lambda: (cli.json("why", 8615)["last_holder"] or {}).get("exit_status") == 3)  # noqa: B023
    assert "The container crashing had it until" in words(agent.text("why", 8615))

    run("systemd-run", "--collect", "--unit=api", "busybox", "httpd", "-f", "-p", 8616)
    eventually(lambda: agent.claims(8616))
    send_signal(signal.SIGSEGV, *net.holders(8616))
    eventually(lambda: "of api.service had it until" in words(agent.text("why", 8616)))
    assert agent.json("why", 8616)["last_holder"]["exit_status"] == 128 + signal.SIGSEGV


@case(SYSTEMD)
def a_unit_is_named_and_its_command_frees_the_port() -> None:
    agent = Agent()
    run("systemd-run", "--collect", "--unit=shop", "busybox", "httpd", "-f", "-p", 8617)
    run("systemd-run", "--collect", "--unit=lazy", "--socket-property=ListenStream=8618", "sleep", "infinity")
    eventually(lambda: agent.claims(8617) and agent.claims(8618))
    for port, unit in ((8617, "shop.service"), (8618, "lazy.socket")):
        assert [claim["port"] for claim in agent.json("why", unit)["claims"]] == [port]
        assert f"systemctl stop -- {unit}" in agent.text("reclaim", port, "--yes", status=1).out
        story = agent.text("why", port)
        assert unit in words(story).partition(". ")[0]
        follow(story, "systemctl stop")
        assert not net.is_taken(port)


@case(BARE, wide=OTHER_KERNELS)
def the_kernels_own_refusals_come_with_a_command() -> None:
    agent = Agent()
    leave = """if True:
        import socket, subprocess
        server = socket.create_server(("", 8619))
        subprocess.Popen(["sleep", "300"], pass_fds=[server.fileno()])
    """
    binder = Background("python3", "-c", leave)
    binder.process.wait()
    defer(send_signal, signal.SIGKILL, *net.holders(8619))
    eventually(lambda: f"python3 {binder.pid}" in words(agent.text("why", 8619)))
    story = agent.text("why", 8619)
    assert "has exited" in words(story)
    follow(story, "kill")
    eventually(lambda: not net.holders(8619))

    low = (*AS_USER, "python3", "-c", "import socket; socket.create_server(('', 619))")
    assert "sysctl" not in agent.text("why", 619).out
    run(*low, status=1)
    defer(run, "sysctl", "-w", "net.ipv4.ip_unprivileged_port_start=1024")
    (note,) = eventually(lambda: agent.json("why", 619)["notes"])
    sh(note.rpartition(": ")[2])
    run(*low)

    with net.listener(8620), socket.create_connection(("127.0.0.1", 8620)) as outgoing:
        port = outgoing.getsockname()[1]
        defer(sh, "echo > /proc/sys/net/ipv4/ip_local_reserved_ports")
        run("sysctl", "-w", "net.ipv4.ip_local_reserved_ports=700-710")
        follow(agent.text("why", port), "sysctl")
        assert Path("/proc/sys/net/ipv4/ip_local_reserved_ports").read_text().strip() == f"700-710,{port}"
        assert "sysctl" not in agent.text("why", port).out

    with socket.create_server(("::", 8621), family=socket.AF_INET6, dualstack_ipv6=True):
        assert "IPV6_V6ONLY" not in agent.text("why", 8621).out
        assert net.is_taken(8621)
        eventually(lambda: "IPV6_V6ONLY" in agent.text("why", 8621).out)


@case(wide=(SYSTEMD,))
def a_stopped_shim_is_let_go_on() -> None:
    docker, agent = Docker(), Agent()
    held = docker.publish("held", 8622)
    agent.knows(8622, held.id, "held")
    init = docker.init_pid(held)
    shim = int(run("ps", "-o", "ppid=", "-p", init).out)
    send_signal(signal.SIGSTOP, shim)
    defer(send_signal, signal.SIGCONT, shim)
    send_signal(signal.SIGKILL, init)
    agent.webhook.wait_for("firing", 8622)
    proxies = net.holders(8622)
    refusal = agent.text("reclaim", 8622, "--yes", status=1)
    assert f"shim, pid {shim}, is stopped" in words(refusal) and net.holders(8622) == proxies
    assert f"kill -CONT {shim}" in words(agent.text("why", 8622, status=1))
    follow(refusal, "kill -CONT")
    agent.webhook.wait_for("resolved", 8622)
    docker.publish("next", 8622)


@case(wide=(SYSTEMD,))
def rootless_podman_is_stopped_as_its_user_or_has_lost_the_container() -> None:
    podman, agent = RootlessPodman(), Agent()
    kept = podman.publish("kept", 8623, "--stop-timeout", "0")
    agent.knows(8623, kept.id)
    follow(agent.text("why", 8623), "runuser")
    eventually(lambda: not net.holders(8623))

    lost = podman.publish("lost", 8624)
    agent.knows(8624, lost.id)
    init = podman.init_pid(lost)
    defer(send_signal, signal.SIGKILL, init)
    for directory in ("containers", "libpod", "crun"):
        shutil.rmtree(user_runtime_dir() / directory, ignore_errors=True)
    assert "lost" not in podman("ps").out and net.answer(8624) == "lost"
    story = agent.text("why", 8624)
    assert "Podman has lost" in words(story)
    follow(story, "kill")
    eventually(lambda: has_exited(init) and not net.holders(8624))


@case(wide=(SYSTEMD,))
def a_command_reaches_the_docker_that_has_the_container() -> None:
    Docker()
    second, agent = SecondDocker(), Agent()
    other = second.publish("other", 8625, "--stop-timeout", "0")
    agent.knows(8625, other.id, "other")
    story = agent.text("why", 8625)
    assert "2 Docker daemons run here" in words(story)
    follow(story, "docker -H")
    assert not net.holders(8625)
