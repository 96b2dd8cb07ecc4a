"""Cilium's host ports, in pinned maps that the case fills."""

import socket

from rig import bridged
from rig.agent import Agent, Cli
from rig.bridged import Bridged
from rig.catalog import BARE, OTHER_KERNELS, case
from rig.cilium import HOST_PORT, LOOPBACK, NODE_PORT, LoadBalancer, Map
from rig.judge import reclaim_refuses
from rig.system import eventually

POD = "kubepods.slice/cri-containerd-{id}.scope"


@case(BARE, wide=OTHER_KERNELS)
def a_host_port_outlives_its_pod() -> None:
    bridged.bridge()
    agent, gone, alive = Agent("--interval", "1s"), Bridged(2, POD), Bridged(3, POD)
    four, six = LoadBalancer(4), LoadBalancer(6, backends_version=2)
    # More than one batch of services, which are no host ports and may well lead nowhere.
    four.add(range(30000, 30600), "10.77.0.99", NODE_PORT)
    four.add(range(8500, 8501), gone.address)
    six.add(range(8500, 8501), gone.address6)
    four.add(range(8501, 8502), alive.address, protocol=0)
    agent.knows(8500, gone.id)
    agent.knows(8501, alive.id)
    assert {claim["protocol"] for claim in agent.claims(8501)} == {"tcp", "udp"}
    assert not agent.claims(30000)
    four.add(range(8502, 8503), alive.address, HOST_PORT | LOOPBACK)
    (local,) = eventually(lambda: agent.claims(8502))
    assert local["address"] == "127.0.0.1", local

    gone.remove()
    assert agent.webhook.wait_for("firing", 8500)["leak"]["owner"]["id"] == gone.id
    before = four.services.dump(), four.backends.dump()
    for cli in (agent, Cli()):
        leak = cli.only_leak()
        assert (leak["kind"], leak["port"], leak["remedy"]["reclaimable"]) == ("stale_forward", 8500, False)
        assert {claim["address"] for claim in leak["claims"]} == {"0.0.0.0", "::"}
        assert "k8s-app=cilium" in reclaim_refuses(cli, 8500)["commands"][0]
    assert (four.services.dump(), four.backends.dump()) == before

    for maps in (four, six):
        maps.remove(8500, socket.IPPROTO_TCP)
    agent.webhook.wait_for("resolved", 8500)
    assert agent.finds_nothing()


@case(BARE)
def an_unknown_layout_is_a_blind_spot() -> None:
    agent = Agent("--interval", "1s")
    Map("cilium_lb4_backends_v3", 4, 12)
    for name, key_bytes in (("cilium_lb4_services_v2", 16), ("cilium_lb4_services_v3", 12)):
        services = Map(name, key_bytes, 12)
        for cli in (agent, Cli()):
            eventually(lambda: name in str(cli.json("scan", status=None)["blind_spots"]))  # noqa: B023
            said = cli.text("scan", status=None)
            assert "layout" in said.out + said.err
        services.path.unlink()
    eventually(lambda: "ilium" not in str(agent.json("scan")["blind_spots"]))
