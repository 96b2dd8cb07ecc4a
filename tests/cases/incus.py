"""Real Incus. Its proxy devices publish a system container's ports."""

import functools
import os
import signal
from pathlib import Path

from rig import net
from rig.agent import Cli
from rig.catalog import Guest, case
from rig.judge import engine_agent, reclaim_refuses
from rig.living import is_healthy
from rig.system import defer, eventually, run, scratch, send_signal, sh

INCUS = Guest(extra="incus")
HOST, INSTANCE = "192.0.2.3", "10.25.0.2"


@functools.cache
def start_incus() -> None:
    """Does what the package's scripts would have done, and makes an image of busybox."""
    sh(f"""
        systemd-sysusers
        echo root:1000000:1000000000 | tee -a /etc/subuid >> /etc/subgid
        echo INCUS_SKIP_INSTANCE_TYPES=1 > /etc/default/incus
        systemctl daemon-reload
        systemctl start incus
        incus storage create default dir

        cd {scratch()}
        mkdir -p rootfs/{{dev,etc,proc,sbin,sys}}
        tar -C rootfs -xf /opt/busybox.tar
        ln -s /bin/busybox rootfs/sbin/init
        echo system > rootfs/www/index.html
        echo '::sysinit:/bin/ip link set lo up' > rootfs/etc/inittab
        echo '::respawn:/bin/httpd -f -h /www' >> rootfs/etc/inittab
        printf '%s\\n' 'architecture: x86_64' 'creation_date: 1' > metadata.yaml
        tar -cf image.tar metadata.yaml rootfs
        incus image import image.tar --alias busybox
    """)


@case(wide=[INCUS], seconds=600)
def ok_incus_proxy_devices() -> None:
    """forkproxy holds a socket of the host's from inside the container's network namespace."""
    start_incus()
    agent = engine_agent()
    # A device in NAT mode needs an address other than loopback to listen on.
    sh(f"ip link add public up type dummy; ip address add {HOST}/32 dev public")
    defer(run, "ip", "link", "del", "public")
    run("incus", "init", "busybox", "system", "--storage", "default")
    defer(run, "incus", "delete", "--force", "system")
    add = ("incus", "config", "device", "add", "system")
    run(*add, "eth0", "nic", "nictype=routed", f"ipv4.address={INSTANCE}")
    run(*add, "forked", "proxy", "listen=tcp:0.0.0.0:8330", "connect=tcp:127.0.0.1:80")
    run(*add, "natted", "proxy", f"listen=tcp:{HOST}:8331", f"connect=tcp:{INSTANCE}:80", "nat=true")
    run("incus", "start", "system")

    (proxy,) = eventually(lambda: net.holders(8330))
    assert "forkproxy" in Path(f"/proc/{proxy}/cmdline").read_text()
    assert not os.path.samefile(f"/proc/{proxy}/ns/net", "/proc/1/ns/net")
    assert "dport 8331 dnat" in run("nft", "list", "table", "inet", "incus").out

    def serves() -> bool:
        return net.answer(8330) == net.answer(8331, HOST) == "system"

    is_healthy(agent, 8330, serves)
    reclaim_refuses(agent, 8331)

    # The container and its proxy outlive the daemon, as in an upgrade.
    run("systemctl", "stop", "incus.socket", "incus")
    defer(run, "systemctl", "start", "incus")
    is_healthy(agent, 8330, serves)


@case(wide=[INCUS], seconds=600)
def forkproxy_outlives_its_instance() -> None:
    """The instance dies while the daemon, which would end its proxies, is away."""
    start_incus()
    agent = engine_agent()
    run("incus", "init", "busybox", "mail", "--storage", "default")
    defer(run, "incus", "delete", "--force", "mail")
    sh("incus config device add mail web proxy listen=tcp:0.0.0.0:8332 connect=tcp:127.0.0.1:80")
    run("incus", "start", "mail")
    is_healthy(agent, 8332, lambda: net.answer(8332) == "system")
    init = run("incus", "query", "/1.0/instances/mail/state").json["pid"]
    run("systemctl", "stop", "incus.socket", "incus")
    defer(run, "systemctl", "start", "incus")
    send_signal(signal.SIGKILL, init)

    agent.webhook.wait_for("firing", 8332)
    for cli in (agent, Cli()):
        leak = cli.only_leak()
        assert (leak["kind"], leak["owner"]["name"], leak["owner"]["runtime"]) == (
            "orphaned_proxy",
            "mail",
            "incus",
        )
    assert agent.json("reclaim", 8332, "--yes")["outcome"] == "done"
    # As a server binds. The proxy's closed connections may still be in TIME_WAIT.
    net.listener(8332).close()
    agent.webhook.wait_for("resolved", 8332)
