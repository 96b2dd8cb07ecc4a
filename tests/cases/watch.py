"""`portleak watch`."""

import signal

from rig import net
from rig.agent import Agent
from rig.catalog import BARE, case
from rig.shaped import Leaky, Shaped, leak
from rig.system import Background, eventually, send_signal


@case(BARE)
def watch_tells_a_leak_from_bind_to_release() -> None:
    agent = Agent()
    by_port, as_text = agent.watch("--port", 8000), Background(*agent.argv("watch"))
    eventually(lambda: "watching" in as_text.output)
    net.listener(8001).close()
    container = leak(agent, 8000)
    container.server.kill()

    by_port.wait_for(event="resolved")
    story = [event["event"] for event in by_port.events() if event["event"] != "exit"]
    assert story == ["bind", "listen", "death", "leak", "release", "resolved"]
    eventually(lambda: "resolved" in as_text.output)
    assert "8001" in as_text.output and container.id[:12] in as_text.output

    agent.stop()
    assert by_port.process.process.wait(30) == 2, "it says that the agent has gone"


@case(BARE)
def watch_filters_by_container() -> None:
    agent, wanted, other = Agent(), Shaped(), Shaped()
    watch = agent.watch("--container", wanted.id[:12])
    other.start(lambda: net.listener(8000))
    net.listener(8001).close()
    wanted.start(lambda: net.listener(8002))
    other.remove()
    wanted.remove()
    watch.wait_for(event="death")
    assert watch.events(event="listen", port=8002)
    assert {event["container"]["id"] for event in watch.events()} == {wanted.id}


@case(BARE)
def a_slow_reader_never_slows_the_agent() -> None:
    agent = Agent()
    watch = agent.watch("--port", 8001)
    send_signal(signal.SIGSTOP, watch.process.pid)
    before = agent.resident_kib()
    for _ in range(8000):
        net.bound(8001).close()
    Leaky(8000).die()
    agent.webhook.wait_for("firing", 8000)
    assert agent.resident_kib() < before + 8192

    send_signal(signal.SIGCONT, watch.process.pid)
    eventually(lambda: '"lost"' in watch.text)
