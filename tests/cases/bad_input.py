"""Each mistake gets one message with the cause and the next step."""

import struct
from pathlib import Path

from rig import net
from rig.agent import HTTP_PORT, Agent, Cli
from rig.catalog import BARE, case
from rig.launchers import AS_USER, WITHOUT_BTF
from rig.shaped import Leaky, leak
from rig.system import Result, defer, run, scratch


def says(result: Result, *words: str) -> None:
    assert all(word in result.err for word in words), result.err
    assert not any(noise in result.err for noise in ("panicked", "backtrace", "processed ", "R1=")), (
        result.err
    )
    assert len(result.err.splitlines()) <= 8 and not result.out


@case(BARE)
def not_root() -> None:
    Leaky(8000).die()
    cli = Cli()
    says(run(*AS_USER, *cli.argv("run"), status=2), "root", "sudo")
    scan = run(*AS_USER, *cli.argv("scan"), status=None)
    assert scan.status in (2, 3)
    assert "no leaks" not in scan.out.lower()
    assert "root" in scan.out + scan.err


@case(BARE)
def no_view_of_other_processes() -> None:
    """Root, but in a PID namespace of its own, as in a container without hostPID."""
    Leaky(8000).die()
    scan = run("unshare", "--pid", "--fork", "--mount-proc", *Cli().argv("scan", "-o", "json"), status=None)
    assert scan.status in (1, 3)
    assert "processes" in [spot["source"] for spot in scan.json["blind_spots"]]


@case(BARE)
def no_btf() -> None:
    agent = Agent("--interval", "1s", launcher=WITHOUT_BTF)
    (warning,) = [line for line in agent.log.splitlines() if "BTF" in line]
    assert "CONFIG_DEBUG_INFO_BTF" in warning
    assert "probe_bind" in agent.metrics().sources_down()
    assert not agent.metrics().series("portleak_source_unsupported"), "only a mount hides it"
    leak(agent, 8000)


@case(BARE)
def btf_of_a_32_bit_kernel() -> None:
    """No such kernel of Debian's has BTF, so this one's is changed to say that a pointer has 32 bits."""
    real, changed = Path("/sys/kernel/btf/vmlinux"), scratch() / "vmlinux"
    types = bytearray(real.read_bytes())
    header, _, _, strings = struct.unpack_from("4I", types, 4)
    name = types.index(b"\0list_head\0", header + strings) + 1 - header - strings
    list_head = types.index(struct.pack("3I", name, 4 << 24 | 2, 16))
    struct.pack_into("I", types, list_head + 32, 32)  # where its second pointer begins
    changed.write_bytes(types)
    run("mount", "--bind", changed, real)
    defer(run, "umount", real)

    agent = Agent("--interval", "1s")
    assert "32-bit kernel" in agent.log
    assert {"probe_bind", "iterator"} <= agent.metrics().sources_down()
    leak(agent, 8000)


@case(BARE)
def metrics_port_taken() -> None:
    with net.listener(HTTP_PORT, "127.0.0.1"):
        says(run(*Cli().argv("run"), status=2), str(HTTP_PORT), "in use", "--listen")


@case(BARE)
def malformed_flags() -> None:
    for words, named in (
        (("run", "--grace", "ten"), "ten"),
        (("run", "--grase", "10s"), "--grace"),
        (("run", "--listen", "everywhere"), "everywhere"),
        (("run", "--webhook", "hooks.example/x"), "http"),
        (("run", "--webhook", "ftp://127.0.0.1/"), "http"),
        (("run", "--engine", "lxd=/run/lxd.sock"), "containerd"),
        (("run", "--disable-hooks", "bnid"), "bind"),
        (("run", "--config", "/nowhere.toml"), "/nowhere.toml"),
        (("scan", "-o", "yaml"), "json"),
        (("why", "65536"), "65535"),
        (("reclaim", "80/sctp"), "udp"),
    ):
        says(run("portleak", *words, status=2), named)


@case(BARE)
def watch_needs_an_agent() -> None:
    says(Cli().text("watch", status=2), "portleak run")
