"""Rules that lead to an address that no process shows. It is dead only when nothing has it."""

import secrets
from dataclasses import dataclass

from rig import alarmist, bridged, net
from rig.agent import Agent, Cli
from rig.bridged import HOST, Bridged
from rig.catalog import BARE, OTHER_KERNELS, case, elsewhere
from rig.judge import is_no_leak, reclaim_refuses
from rig.system import Background, defer, eventually, run, scratch, sh

ALLOCATION = "3f9a1c52-7be0-41d6-a8c3-90d25e6f47b1"
WITHOUT_SYS_ADMIN = ("setpriv", "--bounding-set=-sys_admin")


@dataclass
class Address:
    address: str
    address6: str = ""
    id: str = ""


class Namespace(Address):
    """A network namespace on the bridge, with an address and no process."""

    def __init__(self, number: int, id: str = ""):
        super().__init__(f"10.77.0.{number}", id=id)
        self.name = f"ns{number}"
        run("ip", "netns", "add", self.name)
        defer(self.remove)
        sh(f"ip link add {self.name} up master br77 type veth peer eth0 netns {self.name}")
        self.sh(
            f"ip link set eth0 up; ip address add {self.address}/24 dev eth0; sysctl -q net.ipv4.ip_forward=1"
        )

    def sh(self, script: str) -> None:
        run("ip", "netns", "exec", self.name, "sh", "-ec", script)

    def relay(self, to: str) -> None:
        self.sh(f"""iptables -t nat -A PREROUTING -p tcp --dport 80 -j DNAT --to {to}
                    iptables -t nat -A POSTROUTING -j MASQUERADE""")

    def remove(self) -> None:
        sh(f"ip link del {self.name}; ip netns del {self.name}", status=None)

    def is_empty(self) -> bool:
        return not run("ip", "netns", "pids", self.name).out


def rule_agent() -> Agent:
    bridged.bridge()
    return Agent("--interval", "1s")


def states(cli: Cli, port: int) -> set[str]:
    return {claim["state"] for claim in cli.claims(port)}


@case(BARE, wide=(*OTHER_KERNELS, *elsewhere(BARE)))
def ok_namespaces_that_forward() -> None:
    """One has two links, as Swarm's ingress does. The other sends traffic back out of its only link."""
    agent, task, ingress, one_armed, behind = (
        rule_agent(),
        Bridged(2),
        Namespace(3),
        Namespace(4),
        Namespace(5),
    )
    ingress.sh("ip link add inner up type dummy")
    for port, router in ((8231, ingress), (8232, one_armed)):
        router.relay(task.address)
        bridged.docker_iptables(router, port)
    sh(f"ip route add 10.78.0.0/24 via {behind.address}")
    bridged.docker_iptables(Address("10.78.0.9"), 8233)
    bridged.docker_iptables(Address(HOST), 8234)

    def forwards() -> bool:
        return task.answers(8231) and task.answers(8232) and ingress.is_empty() and one_armed.is_empty()

    is_no_leak(agent, 8231, forwards)
    assert [states(agent, port) for port in range(8231, 8235)] == [{"healthy"}] * 4

    # As the chart and the unit run it, portleak cannot enter a namespace to see its rules.
    scan = run(*WITHOUT_SYS_ADMIN, *Cli().argv("scan", "-o", "json"), status=3).json
    assert (scan["leaks"], [claim["port"] for claim in scan["unknown"]]) == ([], [8232])


@case(BARE)
def a_rule_to_another_machine_is_not_deleted() -> None:
    """Beyond the gateway, or on the link and silent. The default route also takes a removed network."""
    agent = rule_agent()
    defer(run, "ip", "link", "del", "lan")
    sh("""ip link add lan up type dummy
          ip address add 192.0.2.2/24 dev lan
          ip route add 198.51.100.0/24 via 192.0.2.1""")
    bridged.docker_iptables(Address("198.51.100.7"), 8245)
    bridged.docker_iptables(Address("192.0.2.7"), 8246)
    sh("iptables -t nat -A DOCKER ! -i br-removed -p tcp --dport 8247 -j DNAT --to 198.51.100.8:80")
    agent.webhook.wait_for("firing", 8247)
    assert agent.only_leak()["remedy"]["reclaimable"]
    for port in (8245, 8246):
        assert states(agent, port) == {"unknown"}
        assert agent.json("reclaim", port, "--yes", status=1)["outcome"] == "refused"


@case(BARE)
def a_namespace_that_neither_forwards_nor_waits_is_dead() -> None:
    """Docker starts its container within seconds."""
    agent, idle = rule_agent(), Namespace(2)
    bridged.docker_iptables(idle, 8235)
    assert agent.webhook.wait_for("firing", 8235)["leak"]["kind"] == "stale_forward"
    assert Cli().only_leak()["port"] == 8235
    Background("ip", "netns", "exec", idle.name, "sleep", "1d")
    agent.webhook.wait_for("resolved", 8235)


@case(BARE, wide=OTHER_KERNELS)
def ok_network_before_task() -> None:
    """A sandbox behind a slow pull, and an allocation whose task comes and goes. Then one namespace goes."""
    agent, sandbox, allocation = rule_agent(), Namespace(2, secrets.token_hex(32)), Namespace(3, ALLOCATION)
    alarmist.excuse("a sandbox's network before its first task answers as a dead container's does", 8236)
    bridged.nerdctl(sandbox, 8236)
    bridged.portmap_nftables(allocation, 8237)
    is_no_leak(
        agent, 8236, lambda: states(agent, 8236) == states(agent, 8237) == {"healthy"} and sandbox.is_empty()
    )

    site = scratch()
    (site / "index.html").write_text("billing")
    task = Background("ip", "netns", "exec", allocation.name, "busybox", "httpd", "-f", "-h", site)
    eventually(lambda: net.answer(8237, HOST) == "billing")
    assert states(agent, 8237) == {"healthy"}
    task.kill()
    is_no_leak(agent, 8237, allocation.is_empty)

    alarmist.excuse("from here on the rule is a real leak")
    allocation.remove()
    agent.webhook.wait_for("firing", 8237)
    stranger = Bridged(3)
    assert eventually(lambda: agent.only_leak()["misroutes_to"])["id"] == stranger.id
    assert agent.json("reclaim", 8237, "--yes")["outcome"] == "done"


@case(BARE, wide=OTHER_KERNELS)
def ok_stack_in_user_space() -> None:
    """As under gVisor, the sandbox takes the address off its link. No engine says which it was."""
    bridged.bridge()
    sandbox = Bridged(2)
    bridged.docker_iptables(sandbox, 8238)
    eventually(lambda: sandbox.answers(8238))
    inside = ("nsenter", "--net", "--target", sandbox.pid, "ip")
    run(*inside, "address", "flush", "dev", "eth0")
    agent = Agent("--interval", "1s")
    is_no_leak(agent, 8238, lambda: sandbox.address not in run(*inside, "address").out)
    agent.knows(8238, sandbox.id)

    # With no trace of who has answered for the address, a look without history cannot tell.
    run("ip", "neighbour", "flush", "dev", "br77")
    assert not Cli().json("scan", status=3)["leaks"]
    reclaim_refuses(Cli(), 8238)
    sandbox.remove()
    assert agent.webhook.wait_for("firing", 8238)["leak"]["owner"]["id"] == sandbox.id


@case(BARE)
def a_rule_that_misroutes_does_not_wait_for_the_forward_grace() -> None:
    bridged.bridge()
    agent, old = Agent(grace=1, forward_grace=3600), Bridged(2, "system.slice/nerdctl-{id}.scope")
    bridged.nerdctl(old, 8239)
    agent.knows(8239, old.id)
    old.remove()
    tenant = Bridged(2, "system.slice/nerdctl-{id}.scope")
    eventually(lambda: tenant.answers(8239))
    for leak in (agent.webhook.wait_for("firing", 8239)["leak"], Cli(1, 3600).only_leak()):
        assert (leak["owner"]["id"], leak["misroutes_to"]["id"]) == (old.id, tenant.id)
    assert "nobody saw its owner die" in reclaim_refuses(Cli(), 8239)["reason"]
    assert agent.json("reclaim", 8239, "--yes")["outcome"] == "done"
