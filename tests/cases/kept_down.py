"""A container whose start has failed on a leak comes back, and no other is started."""

from cases.automatic import told
from rig import net
from rig.advice import follow, words
from rig.agent import Agent, Cli
from rig.catalog import OTHER_HOSTS, SYSTEMD, Guest, case
from rig.engines import Container, Docker, web_server
from rig.shaped import leak
from rig.system import eventually


def fail_to_start(docker: Docker, name: str, port: int) -> Container:
    container = docker.create(name, web_server(name), "-p", f"{port}:80", "--restart", "unless-stopped")
    assert docker("start", name, status=None).status
    return container


# The leak is a shaped container's, which needs cgroup v2.
@case(SYSTEMD, wide=(Guest("5.10", docker="20.10"), OTHER_HOSTS[2]))
def reclaim_names_it_and_starts_it_only_when_asked() -> None:
    docker, agent = Docker(), Agent()
    leak(agent, 8601)
    fail_to_start(docker, "web", 8601)
    eventually(lambda: [it["container"]["name"] for it in agent.only_leak()["kept_down"]] == ["web"])
    assert "docker start web" in agent.text("reclaim", 8601, "--yes").out
    assert "docker start web" in agent.webhook.wait_for("resolved", 8601)["text"]
    assert "docker start web" in agent.log and not net.holders(8601)
    assert "docker start web" in Cli().text("why", 8601).out
    follow(agent.text("why", 8601), "docker start")
    eventually(lambda: net.answer(8601) == "web")
    assert not agent.json("why", 8601)["unmet"]

    leak(agent, 8602)
    stopped = docker.create("stopped", web_server("stopped"), "-p", "8602:80")
    elsewhere = fail_to_start(docker, "elsewhere", 8601)
    fail_to_start(docker, "shop", 8602)
    assert "shop" in agent.text("reclaim", 8602, "--start", status=None).out and net.holders(8602)
    assert not agent.json("reclaim", 8602, "--start", "--yes")["ports"][0]["kept_down"]
    eventually(lambda: net.answer(8602) == "shop")
    assert {docker.inspect(it, ".State.Running") for it in (stopped, elsewhere)} == {"false"}


@case(wide=(SYSTEMD,))
def automatic_reclaim_says_when_and_starts_it() -> None:
    docker = Docker()
    setting = {"PORTLEAK_AUTO_RECLAIM_START": "enabled"}
    agent = Agent("--auto-reclaim", "on", "--auto-reclaim-delay", "25s", env=setting)
    docker.create("night", web_server("night"), "-p", "8603:80")
    leak(agent, 8603)
    assert "Automatic reclaim will try to free it in" in words(agent.text("scan", status=1))
    assert docker("start", "night", status=None).status
    assert "Automatic reclaim will try to free it in" in words(agent.text("why", 8603, status=1))
    eventually(lambda: "ended server" in agent.log and net.answer(8603) == "night", 90)
    call = told(agent, 8603, "done")
    assert "started container night" in call["text"] and not call["leak"]["kept_down"], call
