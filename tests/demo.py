"""What `cargo xtask demo` runs in a guest: real Docker leaks port 80, and portleak catches it."""

import os
import signal
import subprocess
import sys

from rig import net
from rig.agent import HTTP_PORT
from rig.engines import Docker
from rig.screen import run_program, take
from rig.system import Background, eventually, send_signal
from rig.webhook import Receiver

screen = take()


def say(text: str) -> None:
    print(f"\n# {text}", file=screen)


def type_in(command: str, status: int = 0) -> None:
    print(f"$ {command}", file=screen)
    assert subprocess.run(command, shell=True, stdout=screen, stderr=screen).returncode == status


def main() -> None:
    os.environ.update({"NO_COLOR": "1"} if "--no-colour" in sys.argv else {"TERM": "xterm"})
    say("Starting Docker. Without KVM this takes a while.")
    docker, receiver = Docker(), Receiver()
    say(f"Starting `portleak run --webhook {receiver.url}`, and a container `web` on port 80.")
    Background("portleak", "run", "--webhook", receiver.url)
    eventually(lambda: net.get(HTTP_PORT, "/readyz")[0] == 200)
    web = docker.publish("web", 80)
    type_in("portleak ports")

    say("The accident: web's proxies hang, and dockerd crashes along with web. Waiting for Docker to return.")
    send_signal(signal.SIGSTOP, *net.held_by(80, "docker-proxy"))
    docker.crash_with(web)
    type_in("docker rm -f web")
    say("Docker has forgotten the container, but its port is still taken.")
    type_in("docker run --rm -p 80:80 busybox true", status=125)

    say("portleak has called the webhook, and raised its metric.")
    print(receiver.wait_for("firing", 80)["text"], file=screen)
    type_in(f"curl -s 127.0.0.1:{HTTP_PORT}/metrics | grep '^portleak_leaks{{'")
    type_in("portleak scan", status=1)

    say("Two commands get the port back.")
    type_in("portleak why 80", status=1)
    type_in("portleak reclaim 80 --yes")
    say("The webhook hears of that too, and a new container can have the port.")
    print(receiver.wait_for("resolved", 80)["text"], file=screen)
    docker.publish("new-web", 80)
    type_in("curl -s 127.0.0.1:80")
    type_in("portleak scan")


run_program(main, screen)
