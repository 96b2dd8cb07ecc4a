"""The files of `cargo xtask dist`, installed as users install them."""

import json
import os
import re
import signal
from pathlib import Path

from rig import net
from rig.agent import HTTP_PORT
from rig.catalog import Guest, case, elsewhere
from rig.engines import Docker
from rig.system import (
    Background,
    Json,
    defer,
    eventually,
    run,
    scratch,
    send_signal,
    sh,
    succeeds,
    throughout,
)
from rig.unit import start_unit, unit_property, wait_until_ready
from rig.webhook import Receiver

WITH_DIST = Guest(extra="dist")
CONFIG = Path("/etc/portleak/config.toml")
BY_HAND = Path("/usr/local/bin/portleak")
UNIT_BY_HAND = Path("/etc/systemd/system/portleak.service")
PORT = 8080

# What Debian and the tarballs call each machine.
NAMES = {
    "x86_64": ("amd64", "amd64"),
    "aarch64": ("arm64", "arm64"),
    "armv7l": ("armhf", "armv7"),
    "ppc64le": ("ppc64el", "ppc64le"),
    "s390x": ("s390x", "s390x"),
}


def released(pattern: str) -> Path:
    debian, own = NAMES[os.uname().machine]
    (file,) = Path("/job/dist").glob(pattern.format(debian=debian, own=own))
    return file


def version() -> str:
    return released("*_{debian}.deb").name.split("_")[1]


def on_a_host_without_portleak() -> Receiver:
    """Returns a receiver for the agent's calls."""
    BY_HAND.unlink(missing_ok=True)
    defer(run, "install", "/job/portleak", BY_HAND)
    defer(sh, "systemctl daemon-reload; rm -rf /etc/portleak /run/portleak /var/lib/portleak")
    return Receiver()


def configure(webhook: Receiver) -> None:
    CONFIG.parent.mkdir(exist_ok=True)
    with CONFIG.open("a") as config:
        config.write(f'grace = "3s"\nwebhook = ["{webhook.url}"]\n')


def leftovers() -> list[str]:
    return run("find", "/etc", "/usr", "/var/lib", "/run", "-xdev", "-iname", "*portleak*").out.split()


def running_program() -> Path:
    return Path(f"/proc/{unit_property('MainPID')}/exe").readlink()


def leak_a_port(docker: Docker, webhook: Receiver, *portleak: object) -> Json:
    """A container dies while dockerd hangs. `portleak` are the words that run the command."""
    web = docker.publish("web", PORT)
    eventually(lambda: "web" in run(*portleak, "ports").out)
    init = docker.init_pid(web)
    docker.freeze()
    send_signal(signal.SIGKILL, init)
    leak = webhook.wait_for("firing", PORT)["leak"]
    assert (leak["kind"], leak["owner"]["id"], leak["owner"]["name"]) == ("orphaned_proxy", web.id, "web")
    return leak


def is_still_leaked(leak: Json) -> None:
    wait_until_ready()
    (now,) = run("/usr/bin/portleak", "scan", "-o", "json", status=1).json["leaks"]
    assert [now[field] for field in ("id", "since", "owner")] == [leak["id"], leak["since"], leak["owner"]]


def ends_once(leak: Json, docker: Docker, webhook: Receiver) -> None:
    run("portleak", "reclaim", PORT, "--yes")
    assert not net.holders(PORT)
    assert webhook.wait_for("resolved", PORT)["leak"]["id"] == leak["id"]
    docker.thaw()
    assert webhook.history() == [("firing", PORT), ("resolved", PORT)]


@case(wide=(WITH_DIST, *elsewhere(WITH_DIST)), seconds=600)
def the_deb_starts_catches_a_leak_and_goes_without_a_trace() -> None:
    docker, webhook = Docker(), on_a_host_without_portleak()
    run("dpkg", "--install", released("*_{debian}.deb"))
    wait_until_ready()
    assert unit_property("UnitFileState") == "enabled"
    assert run("portleak", "--version").out.split()[1] == version()

    # The commented values are said to be the defaults.
    uncommented = scratch() / "config.toml"
    uncommented.write_text(re.sub(r"(?m)^#(?=\w)", "", CONFIG.read_text()))
    checks = [run("portleak", "run", "--check", "--config", file).out for file in (CONFIG, uncommented)]
    values = {re.sub(r" *#.*", "", check).replace('["off"]', "[]") for check in checks}
    assert checks[0] != checks[1] and len(values) == 1

    configure(webhook)
    start_unit("restart")
    leak = leak_a_port(docker, webhook, "portleak")
    before = unit_property("MainPID")
    run("dpkg", "--install", released("*_{debian}.deb"))
    assert unit_property("MainPID") not in (before, "0")
    is_still_leaked(leak)
    ends_once(leak, docker, webhook)

    run("dpkg", "--remove", "portleak")
    assert not net.holders(HTTP_PORT)
    assert webhook.url in CONFIG.read_text() and os.listdir("/var/lib/portleak")
    run("dpkg", "--purge", "portleak")
    assert leftovers() == []


def install_the_first_release(webhook: Receiver) -> None:
    """As its manual said."""
    configure(webhook)
    run("install", "/job/first-release/portleak", BY_HAND)
    run("install", "-m", "644", "/job/first-release/portleak.service", UNIT_BY_HAND)
    run("systemctl", "enable", "--now", "portleak")
    wait_until_ready()
    assert run("portleak", "--version").out.split()[1] == "0.1.0"


@case(wide=[WITH_DIST], seconds=600)
def the_deb_takes_over_from_the_first_release_during_a_leak() -> None:
    docker, webhook = Docker(), on_a_host_without_portleak()
    install_the_first_release(webhook)
    leak = leak_a_port(docker, webhook, "portleak")
    # It records a call only after it was answered, and a stop just then would repeat it.
    eventually(lambda: not any(json.loads(Path("/run/portleak/state.json").read_text())["outbox"].values()))

    # The changelog's step for a unit that was installed by hand.
    sh(f"systemctl disable --now portleak; rm {UNIT_BY_HAND}")
    installing = run("dpkg", "--force-confold", "--install", released("*_{debian}.deb"))
    assert f"sudo rm {BY_HAND}" in installing.err
    assert running_program() == Path("/usr/bin/portleak")
    assert unit_property("UnitFileState") == "enabled"
    is_still_leaked(leak)
    # A script that still finds the old command must not be told that all is well.
    assert run(BY_HAND, "scan", status=None).status != 0
    throughout(lambda: len(webhook.accepted) == 1, 10)
    BY_HAND.unlink()
    ends_once(leak, docker, webhook)
    run("dpkg", "--purge", "portleak")
    assert leftovers() == []


@case(wide=[WITH_DIST])
def the_deb_respects_what_an_administrator_chose() -> None:
    install_the_first_release(on_a_host_without_portleak())
    edited = UNIT_BY_HAND.read_text() + "\n[Service]\nNice=5\n"
    UNIT_BY_HAND.write_text(edited)
    installing = run("dpkg", "--force-confold", "--install", released("*_{debian}.deb"))
    assert "stays in force" in installing.err and UNIT_BY_HAND.read_text() == edited
    wait_until_ready()
    assert running_program() == BY_HAND

    sh(f"systemctl disable --now portleak; rm {UNIT_BY_HAND} {BY_HAND}")
    run("dpkg", "--install", released("*_{debian}.deb"))
    assert (unit_property("UnitFileState"), unit_property("ActiveState")) == ("disabled", "inactive")
    run("dpkg", "--purge", "portleak")


@case(wide=[WITH_DIST], seconds=600)
def the_rpm_takes_over_from_the_tarball_during_a_leak() -> None:
    docker, webhook = Docker(), on_a_host_without_portleak()
    configure(webhook)
    sh(f"""
        cd {scratch()} && tar -xf {released("portleak-*-linux-{own}.tar.gz")} && cd portleak-*
        install portleak {BY_HAND} && install -m 644 portleak.service {UNIT_BY_HAND}
        systemctl enable --now portleak
    """)
    wait_until_ready()
    leak = leak_a_port(docker, webhook, "portleak")

    # Debian's rpm knows of no installed package, so not of the one that has /bin/sh.
    package = released("*.x86_64.rpm")
    needs = run("rpm", "--query", "--requires", "--package", package).out.splitlines()
    assert {need for need in needs if not need.startswith(("rpmlib(", "config("))} == {"/bin/sh"}
    run("rpm", "--install", "--nodeps", package)
    assert running_program() == Path("/usr/bin/portleak")
    assert unit_property("UnitFileState") == "enabled"
    is_still_leaked(leak)
    BY_HAND.unlink()
    ends_once(leak, docker, webhook)

    run("rpm", "--erase", "portleak")
    assert not net.holders(HTTP_PORT)
    Path(f"{UNIT_BY_HAND}.by-hand").unlink()
    assert sorted(leftovers()) == ["/etc/portleak", "/run/portleak", "/var/lib/portleak"]


@case(wide=[WITH_DIST], seconds=600)
def the_image_is_pushed_and_pulled_and_catches_a_leak() -> None:
    docker, webhook = Docker(), on_a_host_without_portleak()
    store = scratch()
    registry = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(store)}}}
    (store / "config.yml").write_text(json.dumps({**registry, "http": {"addr": "127.0.0.1:5000"}}))
    Background("docker-registry", "serve", store / "config.yml")
    eventually(lambda: net.get(5000, "/v2/")[0] == 200)
    tagged = f"docker://127.0.0.1:5000/portleak:{version()}"
    archive = f"oci-archive:{released('*-image.tar')}"
    run(
        "skopeo",
        "copy",
        "--all",
        "--preserve-digests",
        "--dest-tls-verify=false",
        archive,
        tagged,
        seconds=300,
    )
    index = run("skopeo", "inspect", "--raw", "--tls-verify=false", tagged).json
    assert len(index["manifests"]) == len(list(Path("/job/dist").glob("*.deb")))

    image = f"127.0.0.1:5000/portleak@{released('*-image.digest').read_text().strip()}"
    docker("pull", image)
    defer(docker, "rmi", image)
    rights = [
        f"--cap-add={name}" for name in ("BPF", "PERFMON", "SYS_PTRACE", "DAC_READ_SEARCH", "NET_ADMIN")
    ]
    on_the_host = ("--pid=host", "--network=host", "--security-opt=apparmor=unconfined", "--cap-drop=ALL")
    flags = ("run", "--grace=3s", "--webhook", webhook.url)
    docker("run", "--detach", "--name=portleak", *on_the_host, *rights, image, *flags)
    defer(docker, "rm", "--force", "portleak")
    wait_until_ready()
    leak_a_port(docker, webhook, "docker", "exec", "portleak", "portleak")
    docker.thaw()
    webhook.wait_for("resolved", PORT)


@case(wide=elsewhere(WITH_DIST))
def the_image_has_this_architecture() -> None:
    run("systemctl", "start", "containerd")
    run("ctr", "images", "import", released("*-image.tar"))
    image = f"localhost/portleak:{version()}"
    defer(succeeds, "ctr", "images", "rm", "--sync", image)
    assert version() in run("ctr", "run", "--rm", image, "probe", "portleak", "--version").out
