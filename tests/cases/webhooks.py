"""Webhook calls: over HTTPS, through a proxy, and to a receiver that misbehaves."""

import email.utils
import shutil
import time
from functools import partial

from rig import bridged, net
from rig.agent import Agent
from rig.catalog import BARE, case, elsewhere
from rig.shaped import Leaky, leak
from rig.system import eventually, run, scratch
from rig.tls import self_signed
from rig.webhook import Receiver


@case(BARE, wide=elsewhere(BARE))
def https_webhook() -> None:
    """A certificate that the host trusts gets the call. Without that trust, nothing is sent."""
    certificate = scratch() / "certificate.pem"
    receiver = Receiver(tls=self_signed(certificate))

    trusting = Agent("--node-name", "worker-3", webhook=receiver, env={"SSL_CERT_FILE": str(certificate)})
    leak(trusting, 8000)
    (call,) = receiver.accepted
    found = trusting.only_leak()
    # A call may be read hours later, so it has no command that names a pid.
    assert found["remedy"]["by_hand"]
    found["remedy"]["by_hand"] = []
    assert (call["schema"], call["node"], call["leak"]) == (1, "worker-3", found)
    assert "8000" in call["text"] and "worker-3" in call["text"] and "\n" not in call["text"]
    trusting.stop()

    wary = Agent(webhook=receiver)
    eventually(lambda: wary.metric("portleak_webhook_calls_total", result="failed") > 0)
    assert receiver.attempts == 1
    (check,) = [check for check in wary.json("doctor", status=1)["checks"] if "webhook" in check["name"]]
    assert not check["ok"] and "certificate" in check["detail"]


@case(BARE)
def a_receiver_that_was_down_gets_every_call_in_order() -> None:
    """Down, then failing, then slow. Verdicts and a second receiver do not wait for it."""
    steady, flaky = Receiver(), Receiver(9098)
    flaky.stop()
    agent = Agent("--webhook", flaky.url, webhook=steady)
    leak(agent, 8000).server.kill()
    steady.wait_for("resolved", 8000)

    flaky.status = 503
    flaky.start()
    second = leak(agent, 8001)
    eventually(lambda: flaky.attempts > 0)
    flaky.status, flaky.delay = 204, 1
    second.server.kill()

    expected = [("firing", 8000), ("resolved", 8000), ("firing", 8001), ("resolved", 8001)]
    eventually(lambda: len(flaky.accepted) >= len(expected), 120)
    assert flaky.history() == steady.history() == expected
    assert agent.metric("portleak_webhook_calls_total", result="dropped") == 0


@case(BARE)
def a_receiver_that_hangs_delays_nothing() -> None:
    agent = Agent()
    agent.webhook.delay = 3600
    for port in (8000, 8001):
        Leaky(port).die()
    eventually(lambda: agent.webhook.attempts > 0)
    eventually(lambda: agent.metric("portleak_leaks") == 2)
    agent.webhook.delay = 0
    eventually(lambda: sorted(agent.webhook.history()) == [("firing", 8000), ("firing", 8001)], 120)


@case(BARE)
def a_receiver_that_asks_for_a_pause_gets_it() -> None:
    """One says it in seconds, one as a date, and one asks for longer than the agent is going to run."""
    pause, counting, dating, patient = 6, Receiver(), Receiver(9098), Receiver(9097)
    counting.status, counting.retry_after = 429, str(pause)
    patient.status, patient.retry_after = 429, "120"
    dating.stop()
    agent = Agent("--webhook", dating.url, "--webhook", patient.url, webhook=counting)
    Leaky(8000).die()
    eventually(lambda: counting.attempts)
    counting.status = 204

    date = int(time.time()) + pause
    dating.status, dating.retry_after = 503, email.utils.formatdate(date, usegmt=True)
    date_is_reached = time.monotonic() + date - time.time()
    dating.start()
    eventually(lambda: dating.attempts)
    dating.status = 204

    for receiver in (counting, dating):
        receiver.wait_for("firing", 8000)
    assert counting.attempted[1] - counting.attempted[0] >= pause, counting.attempted
    assert dating.attempted[1] >= date_is_reached - 0.1, (dating.attempted, date_is_reached)
    assert patient.attempts == 1
    assert agent.metric("portleak_webhook_calls_total", result="dropped") == 0


@case(BARE)
def a_call_that_is_refused_is_dropped_after_five_tries() -> None:
    """A receiver that only says "not now" is tried for longer."""

    def answering(status: int) -> Receiver:
        receiver = Receiver(9000 + status)
        receiver.status = status
        return receiver

    def dropped() -> float:
        return agent.metric("portleak_webhook_calls_total", result="dropped")

    refusing, busy = list(map(answering, (400, 401, 404))), list(map(answering, (408, 425, 429)))
    agent = Agent(*(word for one in refusing + busy for word in ("--webhook", one.url)))
    container = leak(agent, 8000)
    eventually(lambda: any(one.attempts > 5 for one in refusing) or dropped() >= len(refusing))
    assert [one.attempts for one in refusing] == [5] * len(refusing)
    eventually(lambda: all(one.attempts >= 5 for one in busy))
    for receiver in refusing + busy:
        receiver.status = 204

    container.server.kill()
    for receiver in refusing + busy:
        receiver.wait_for("resolved", 8000)
    assert all(one.history() == [("resolved", 8000)] for one in refusing)
    assert all(one.history() == [("firing", 8000), ("resolved", 8000)] for one in busy)
    assert dropped() == len(refusing)


@case(BARE)
def no_proxy_takes_address_ranges() -> None:
    bridged.bridge()
    proxy, outside = Receiver(3128), Receiver(host="127.0.1.1")
    exempt = [Receiver(host=host) for host in ("127.0.0.1", bridged.HOST, bridged.HOST6)]
    env = {"HTTP_PROXY": proxy.url, "NO_PROXY": "example.org, 127.0.0.0/24,10.0.0.0/8, fd00::/8"}
    Agent(*(word for one in exempt for word in ("--webhook", one.url)), webhook=outside, env=env)
    Leaky(8000).die()
    eventually(lambda: sum(len(one.accepted) for one in (proxy, outside, *exempt)) == 1 + len(exempt))
    assert proxy.addressees == {outside.authority}, proxy.addressees
    assert [one.history() for one in exempt] == [[("firing", 8000)]] * len(exempt)


@case(BARE)
def each_service_gets_its_own_format() -> None:
    """One container leaks five ports, and one of them then blocks a bind."""
    services = {
        name: Receiver(9090 + number)
        for number, name in enumerate(("slack", "teams", "discord", "pagerduty"))
    }
    headers = scratch() / "headers"
    headers.write_text("Authorization: Bearer ours\r\n")
    urls = [
        f"--webhook={name}={it.url.replace('//', '//key@' if name == 'pagerduty' else '//')}"
        for name, it in services.items()
    ]
    agent = Agent(*urls, "--webhook-headers-file", headers)
    container = leak(agent, 8000, *(partial(net.listener, port) for port in range(8000, 8005)))
    eventually(lambda: all(len(receiver.accepted) == 1 for receiver in services.values()))
    assert net.is_taken(8002)
    update = eventually(lambda: [call for call in agent.webhook.accepted if call["update"]])[0]
    assert (update["update"], update["status"], update["leak"]["blocking"]) == ("blocking", "firing", True)
    assert update["leak"]["id"] == agent.webhook.wait_for("firing", 8002)["leak"]["id"]
    container.server.kill()

    eventually(lambda: all(len(receiver.accepted) == 3 for receiver in services.values()))
    assert all("Ports 8000-8004/tcp" in str(receiver.accepted[0]) for receiver in services.values())
    events = services["pagerduty"].accepted
    assert [event["event_action"] for event in events] == ["trigger", "trigger", "resolve"]
    assert [event["payload"]["severity"] for event in events[:2]] == ["warning", "critical"]
    assert {(event["routing_key"], event["dedup_key"]) for event in events} == {
        ("key", events[0]["dedup_key"])
    }
    assert agent.webhook.authorization == "Bearer ours" and not any(
        it.authorization for it in services.values()
    )

    tested = run(
        "portleak",
        "test-webhook",
        *urls,
        "--webhook",
        agent.webhook.url,
        "--webhook",
        "http://127.0.0.1:1/",
        status=1,
    ).out
    assert [line[:4] for line in tested.splitlines() if line[0] != " "] == ["ok  "] * 5 + ["FAIL"]
    assert [(call["status"], call["test"]) for call in agent.webhook.accepted[-2:]] == [
        ("firing", True),
        ("resolved", True),
    ]


@case(BARE)
def a_reboot_resolves_what_was_firing() -> None:
    """To the agent, a reboot is another boot id and an empty state directory. One receiver is down for it."""
    pager = Receiver(9098)
    late = Receiver(9097)
    late.stop()
    boot_id = scratch() / "boot_id"
    boot_id.write_text("first")
    mount = f'mount --bind {boot_id} /proc/sys/kernel/random/boot_id && exec "$@"'
    urls = ("--webhook", "pagerduty=" + pager.url.replace("//", "//key@"), "--webhook", late.url)
    agent = Agent(*urls, launcher=("unshare", "--mount", "sh", "-c", mount, "-"))
    container = leak(agent, 8000)
    eventually(lambda: pager.accepted)
    agent.stop()
    container.server.kill()
    shutil.rmtree(agent.state_dir)
    boot_id.write_text("second")
    late.start()
    agent.start()

    for receiver in (agent.webhook, late):
        end = receiver.wait_for("resolved", 8000, seconds=20)
        assert receiver.history() == [("firing", 8000), ("resolved", 8000)]
        assert end["leak"]["id"] == receiver.accepted[0]["leak"]["id"] and "rebooted" in end["text"]
    eventually(lambda: len(pager.accepted) == 2)
    assert [event["event_action"] for event in pager.accepted] == ["trigger", "resolve"]
    assert len({event["dedup_key"] for event in pager.accepted}) == 1
    eventually(lambda: not list(agent.history_dir.glob("alerts-*")))


@case(BARE)
def a_header_section_may_name_a_port_or_a_scheme() -> None:
    receivers = [Receiver(port) for port in (9097, 9098, 9099)]
    headers = scratch() / "headers"
    sections = ("127.0.0.1:9097", "http://127.0.0.1:9098", "https://127.0.0.1")
    headers.write_text("".join(f"[{name}]\nAuthorization: {name}\n" for name in sections))
    flags = ("--webhook", ",".join(one.url for one in receivers), "--webhook-headers-file", headers)
    run("portleak", "test-webhook", *flags)
    assert [one.authorization for one in receivers] == [*sections[:2], None]
    assert "line 5" in run("portleak", "run", "--check", *flags).err


@case(BARE)
def a_state_file_alone_carries_calls_and_leaks_over_an_upgrade() -> None:
    """0.2.0 has no file of alerts."""
    late = Receiver(9098)
    late.stop()
    agent = Agent("--webhook", late.url)
    container = leak(agent, 8000)
    agent.stop()
    (file,) = agent.history_dir.glob("alerts-*")
    file.unlink()
    late.start()
    agent.start()
    late.wait_for("firing", 8000)
    eventually(lambda: '"outbox":{}' in file.read_text() and container.id in file.read_text())
    container.server.kill()
    late.wait_for("resolved", 8000)
    assert late.history() == agent.webhook.history() == [("firing", 8000), ("resolved", 8000)]
