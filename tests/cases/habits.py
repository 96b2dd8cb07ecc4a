"""What people type without reading the manual, and the manual's recipes."""

import grp
import re
from pathlib import Path

from rig import net, schema
from rig.advice import words
from rig.agent import Agent, Cli
from rig.catalog import BARE, Guest, case
from rig.engines import Docker
from rig.launchers import AS_USER
from rig.processes import Process
from rig.shaped import leak
from rig.system import Background, eventually, run, scratch, sh


@case(BARE)
def a_port_a_url_and_json_are_understood() -> None:
    server = Process(lambda: net.listener(8631))
    for subject in (8631, "localhost:8631", "http://localhost:8631/cart", "why https://shop.example:8631"):
        story = schema.checked(sh(f"portleak {subject} --json").out)
        assert story["claims"][0]["holders"][0]["pid"] == server.pid
    for wrong in ("why 99999 --json", "--json why nobody", "scan -o json --no-such-flag"):
        assert schema.checked(sh(f"portleak {wrong}", 2).out)["error"]


@case(BARE)
def without_root_sockets_are_shown_and_no_port_is_called_free() -> None:
    cli = Cli()
    Process(lambda: net.listener(8632))
    Background(*AS_USER, "busybox", "httpd", "-f", "-p", 8633)
    eventually(lambda: net.holders(8633))
    assert "in use by a process of user root" in words(run(*AS_USER, *cli.argv("why", 8632), status=3))
    listed = schema.checked(run(*AS_USER, *cli.argv("ports", "--json"), status=None).out)
    assert {8632, 8633} <= {claim["port"] for claim in listed["ports"]} and listed["blind_spots"]
    run(*AS_USER, *cli.argv("wait", 8633, "--listening"))
    for command, *flags in (("why",), ("wait", "--timeout", "1s")):
        story = words(run(*AS_USER, *cli.argv(command, 8634, *flags), status=3))
        assert "free" not in story and "Ready" not in story and "hidden" in story, story
    run(*AS_USER, *cli.argv("wait", 8632, "--timeout", "0"), status=1)
    run(*AS_USER, *cli.argv("wait", 8632, "--listening"), status=3)
    assert run(*AS_USER, *cli.argv("doctor"), status=None).out.count("FAIL") == 1


@case(BARE)
def a_member_of_the_read_group_may_ask_and_not_act() -> None:
    agent = Agent(env={"PORTLEAK_READ_GROUP": "adm"})
    member = (*AS_USER[:-1], f"--groups={grp.getgrnam('adm').gr_gid}")
    dead = leak(agent, 8635)
    assert dead.id in run(*member, *agent.argv("why", 8635, "--json"), status=1).out
    assert "free" in run(*member, *agent.argv("wait", 8636)).out
    assert dead.id not in run(*AS_USER, *agent.argv("why", 8635, "--json"), status=3).out
    run(*member, *agent.argv("reclaim", 8635, "--yes"), status=2)
    for arguments in ('["reclaim","8635","--yes"]', '["run"]', '["scan","--config=/etc/shadow"]'):
        assert (
            run(*member, "socat", "-", f"UNIX:{agent.state_dir}/read.sock", stdin=arguments + "\n").out
            == "null"
        )
    for file in set(agent.state_dir.iterdir()) - {agent.state_dir / "read.sock"}:
        run(*member, "test", "-r", file, status=1)
    assert net.holders(8635)
    agent.stop()
    assert (
        dead.id not in run(*member, *Agent(webhook=agent.webhook).argv("why", 8635, "--json"), status=3).out
    )


@case(wide=(Guest(extra="compose"),))
def the_manuals_recipe_deploys_again_and_again() -> None:
    Docker()
    agent, project = Agent(), scratch() / "shop"
    project.mkdir()
    (project / "compose.yaml").write_text("""
        services:
          web:
            image: busybox
            command: sh -c 'echo $RELEASE > /www/index.html; exec httpd -f -h /www'
            stop_grace_period: 0s
            ports: ["80:80", "${SECURE:-443}:80"]
    """)
    manual = Path(__file__).parents[2].joinpath("docs/cli.md").read_text()
    recipe = re.findall(r"## Gating a deploy\s+```sh\n(.*?)```", manual, re.DOTALL)[0]
    enter = f"cd {project}; export PORTLEAK_STATE_DIR={agent.state_dir}"
    leak(agent, 443)
    for release in ("one", "two"):
        sh(f"{enter} RELEASE={release}\n{recipe}")
        eventually(lambda: net.answer(80) == net.answer(443) == release)  # noqa: B023
    assert {claim["port"] for claim in agent.json("why", "web")["claims"]} == {80, 443}
    agent.text("wait", 80, "--timeout", "0", status=1)
    agent.text("wait", 80, "--except", "shop-*")
    with net.listener(8637):
        assert "8637" in sh(f"{enter} SECURE=8637; portleak wait --compose --timeout 0", 1).out
    sh(f"{enter}; docker compose down")
