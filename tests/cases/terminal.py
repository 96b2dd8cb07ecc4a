"""The habits of a good command line, and names that try to abuse it."""

import contextlib
import os
import pty
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from rig import net, schema
from rig.agent import Agent
from rig.catalog import BARE, SYSTEMD, case
from rig.containerd import Pod
from rig.judge import engine_agent
from rig.processes import Process, rename
from rig.shaped import leak
from rig.system import Background, eventually, has_exited, run, sh

COMMANDS = ("run", "scan", "ports", "why", "watch", "reclaim", "doctor")
CONTROL_CHARACTER = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


def reports(agent: Agent, port: int) -> list[list[str]]:
    commands = [("scan",), ("ports",), ("why", str(port)), ("reclaim", str(port)), ("doctor",)]
    return [agent.argv(*words) for words in commands]


def on_a_terminal(argv: Sequence[str], **env: str) -> str:
    ours, theirs = pty.openpty()
    with subprocess.Popen(argv, stdout=theirs, env={**os.environ, "TERM": "xterm", **env}):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal says that its other end has closed
            while True:
                shown += os.read(ours, 65536)
    os.close(ours)
    return shown.decode()


def stays_plain_text(agent: Agent, port: int) -> None:
    """No output has a control character, or a line that a name began."""
    outputs = [run(*argv, status=None).out for argv in reports(agent, port)]
    outputs += [agent.log, agent.metrics().text, *(call["text"] for call in agent.webhook.accepted)]
    for output in outputs:
        assert not CONTROL_CHARACTER.search(output), output
        assert not re.search("^FORGED", output, re.MULTILINE), output
    for argv in reports(agent, port):
        output = run(*argv, "-o", "json", status=None).out
        assert not CONTROL_CHARACTER.search(output), output
        schema.checked(output)


@case(BARE)
def hostile_process_names() -> None:
    agent = Agent()
    watch = Background(*agent.argv("watch"))
    eventually(lambda: "watching" in watch.output)
    names = (b'"\\\nFORGED\x1b[2J', b"';>/tmp/ran;'", b"$(>/tmp/ran)", b"\xff\xc2\x9b\xe2\x80\xae) Z 1")
    servers = [leak(agent, port, name=name).server for port, name in enumerate(names, 8000)]
    Process(lambda: rename(names[0]), lambda: net.is_taken(8000))
    eventually(lambda: agent.metric("portleak_leak_blocking", port=8000) == 1)
    stays_plain_text(agent, 8000)
    assert len(agent.metrics().series("portleak_leak_info")) == len(names)

    for found in agent.leaks():
        sh("\n".join(found["remedy"]["by_hand"]))
    assert not Path("/tmp/ran").exists(), "a suggested command is safe to paste"
    eventually(lambda: all(has_exited(server.pid) for server in servers))
    assert not CONTROL_CHARACTER.search(watch.output)


@case(SYSTEMD)
def hostile_container_name() -> None:
    """containerd takes any text for a label. This container is also in a namespace of its own."""
    agent = engine_agent()
    pod = Pod("hostile", 8500, label='a"\\\nFORGED\x1b]0;x\x07 $(>/tmp/ran)', namespace="tenant")
    agent.knows(8500, pod.container.id)
    eventually(lambda: agent.claims(8500)[0]["owner"]["name"])
    pod.remove(forget_mappings=True)
    found = agent.webhook.wait_for("firing", 8500)["leak"]
    assert "FORGED" in found["owner"]["name"]
    stays_plain_text(agent, 8500)
    assert (found["remedy"]["commands"], found["remedy"]["by_hand"]) == (
        ["portleak reclaim 8500/tcp --yes"],
        [],
    )
    run("sh", "-ec", found["remedy"]["commands"][0], env={"PORTLEAK_STATE_DIR": str(agent.state_dir)})
    assert not Path("/tmp/ran").exists(), "a suggested command is safe to paste"
    agent.webhook.wait_for("resolved", 8500)


@case(BARE)
def colour_width_and_closed_pipes() -> None:
    agent = Agent()
    long_address = "2001:db8:1111:2222:3333:4444:5555:6666"
    run("sysctl", "net.ipv6.ip_nonlocal_bind=1")
    leak(agent, 65000, lambda: net.listener(65000, long_address), name=b"a-very-long-name")
    scan = agent.argv("scan")
    assert "\x1b[" in on_a_terminal(scan)
    assert "\x1b" not in on_a_terminal(scan, NO_COLOR="1")
    assert "\x1b" not in on_a_terminal([*scan, "-o", "json"])

    for argv in reports(agent, 65000):
        piped = run(*argv, status=None).out
        assert "\x1b" not in piped
        assert max(map(len, piped.splitlines())) <= 100, piped

    for argv in [*reports(agent, 65000), ["portleak", "man"], ["portleak", "completions", "bash"]]:
        reader, writer = os.pipe()
        os.close(reader)
        ended = subprocess.run(argv, stdout=writer, stderr=subprocess.PIPE)
        os.close(writer)
        assert ended.returncode in (0, 1) and not ended.stderr, (argv, ended)


@case(BARE)
def help_manual_and_completions() -> None:
    manual, completions = run("portleak", "man").out, run("portleak", "completions", "bash").out
    run("bash", "-n", stdin=completions)
    assert ".TH" in manual
    for command in COMMANDS:
        assert command in manual and command in completions
        _, examples = run("portleak", command, "--help").out.split("Examples:")
        assert f"portleak {command}" in examples


@case(BARE)
def the_schema_rejects_a_wrong_document() -> None:
    """Every case validates the JSON that it reads, which means something only if validation can fail."""
    agent = Agent()
    leak(agent, 8000)
    report = agent.json("scan", status=1)
    assert schema.validator().is_valid(agent.webhook.accepted[0])
    assert not schema.validator().is_valid({})
    for field, wrong in (("port", "8000"), ("kind", "haunted"), ("claims", None)):
        assert not schema.validator().is_valid({**report, "leaks": [{**report["leaks"][0], field: wrong}]})
