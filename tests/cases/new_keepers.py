"""Sockets that a container made, and then put into the keeping of something that lives on."""

from rig import net
from rig.agent import Agent
from rig.catalog import SYSTEMD, case
from rig.engines import HOST_PROGRAMS, Docker, Podman
from rig.judge import is_no_leak
from rig.shaped import CGROUPS
from rig.system import defer, eventually, run, scratch, succeeds

PARK = """
import signal, socket
listener = socket.create_server(("", 8535))
notify = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
notify.connect("/notify")
socket.send_fds(notify, [b"FDSTORE=1"], [listener.fileno()])
signal.pause()
"""


@case(wide=[SYSTEMD])
def ok_installer_moves_bound_daemon() -> None:
    """An installer starts a host program, and moves it to a cgroup of its own once it has bound its port."""
    docker, site, home = Docker(), scratch(), CGROUPS / "node-daemons"
    (site / "index.html").write_text("moved")
    home.mkdir()
    defer(eventually, lambda: succeeds("rmdir", home))
    defer((home / "cgroup.kill").write_text, "1")
    agent = Agent(grace=2, forward_grace=2)
    script = f"""
        /usr/bin/busybox httpd -p 8545 -h {site}
        read own < /proc/self/cgroup
        while read pid; do
            [ $pid = $$ ] || echo $pid > {home}/cgroup.procs
        done < {CGROUPS}${{own#0::}}/cgroup.procs"""
    flags = ("--rm", "--privileged", "--pid", "host", "--network", "host", "--cgroupns", "host")
    docker("run", *flags, "busybox", "nsenter", "-t", 1, "-m", "/bin/sh", "-c", script)
    assert (home / "cgroup.procs").read_text()
    is_no_leak(agent, 8545, lambda: net.answer(8545) == "moved")


@case(wide=[SYSTEMD])
def ok_fd_store() -> None:
    """A service's container parks its listener with systemd, which keeps it for the service's next run."""
    podman, program = Podman(), scratch() / "park.py"
    program.write_text(PARK)
    unit = ("NotifyAccess=all", "FileDescriptorStoreMax=1", "Restart=always", "RestartSec=1h", "Delegate=yes")
    flags = ("--rm", "--name", "park", "--cgroups", "split", "--sdnotify", "ignore", "--network", "host")
    mounts = ("-v", "/run/systemd/notify:/notify", "-v", f"{program}:/park.py", *HOST_PROGRAMS)
    container = ("podman", "run", *flags, *mounts, "busybox", "/usr/bin/python3", "/park.py")
    defer(podman, "rm", "-f", "-t", 0, "park")
    defer(run, "systemctl", "stop", "park")
    agent = Agent(grace=2, forward_grace=2)
    run("systemd-run", "--collect", "--unit", "park", *(f"-p{line}" for line in unit), *container)

    def shows(name: str) -> str:
        return run("systemctl", "show", "-P", name, "park").out.strip()

    eventually(lambda: shows("NFileDescriptorStore") == "1" and agent.claims(8535), 120)
    podman("kill", "park")
    is_no_leak(
        agent, 8535, lambda: shows("SubState") == "auto-restart" and net.holders(8535) == {1: "systemd"}
    )
