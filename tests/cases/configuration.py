"""Settings by flag, variable and file, and the rules that ignore a leak."""

from pathlib import Path

from rig import net
from rig.agent import Agent
from rig.catalog import BARE, case
from rig.shaped import Leaky, leak
from rig.system import run, scratch


def config_file(content: bytes) -> Path:
    file = scratch() / "config.toml"
    file.write_bytes(content)
    return file


@case(BARE)
def flag_beats_variable_beats_file() -> None:
    file = config_file(b'grace = "11s"\nforward_grace = "41s"\ninterval = "21s"\n')
    env = {"PORTLEAK_GRACE": "12s", "PORTLEAK_FORWARD_GRACE": "42s"}
    shown = run("portleak", "run", "--check", "--config", file, "--grace", "13s", env=env).out
    assert all(value in shown for value in ("13s", "42s", "21s"))
    assert not any(value in shown for value in ("11s", "12s", "41s"))
    assert not Path("/run/portleak").exists()


@case(BARE)
def a_file_from_windows_reads_the_same() -> None:
    file = config_file(b'grace = "11s"\nignore_port = ["53/udp"]\n')
    clean = run("portleak", "run", "--check", "--config", file).out
    file.write_bytes(b'\xef\xbb\xbf  grace = " 11s "  \r\n\r\nignore_port = [ "53/udp " ]\r\n')
    assert run("portleak", "run", "--check", "--config", file).out == clean


@case(BARE)
def a_mistake_is_named_with_its_line() -> None:
    for content, words in (
        (b'grace = "5s"\n\nintervall = "5s"\n', ("3", "intervall", "`interval`")),
        (b'# settings\ngrace = "5 sekonds"\n', ("2", "sekonds")),
    ):
        file = config_file(content)
        message = run("portleak", "run", "--check", "--config", file, status=2).err.replace(str(file), "")
        assert all(word in message for word in words)


@case(BARE)
def ignored_ports_and_containers_raise_nothing() -> None:
    by_port, by_container = Leaky(8001), Leaky(8002)
    file = config_file(f'ignore_container = ["{by_container.id}"]\n'.encode())
    agent = Agent("--config", file, env={"PORTLEAK_IGNORE_PORT": "7,8001"})
    by_port.die()
    by_container.die()
    leak(agent, 8000)
    assert net.holders(8001) and net.holders(8002)
    assert agent.only_leak()["port"] == 8000
    assert agent.webhook.history() == [("firing", 8000)]
