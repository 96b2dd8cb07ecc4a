"""Webhook calls: over HTTPS, and to a receiver that misbehaves."""

import ssl

from rig.agent import Agent
from rig.catalog import BARE, case
from rig.shaped import Leaky, leak
from rig.system import eventually, run, scratch
from rig.webhook import Receiver


@case(BARE)
def https_webhook() -> None:
    """A certificate that the host trusts gets the call. Without that trust, nothing is sent."""
    key, certificate = scratch() / "key.pem", scratch() / "certificate.pem"
    run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
        *("-subj", "/CN=receiver", "-addext", "subjectAltName=IP:127.0.0.1"),
        *("-addext", "basicConstraints=critical,CA:FALSE", "-keyout", key, "-out", certificate),
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    receiver = Receiver(tls=tls)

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
    (check,) = [check for check in wary.json("doctor", status=1)["checks"] if not check["ok"]]
    assert "webhook" in check["name"] and "certificate" in check["detail"]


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
