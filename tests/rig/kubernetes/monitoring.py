"""Prometheus with the chart's rules, and the receiver behind Alertmanager that stands for the pager."""

import functools
import json
import urllib.parse

from rig import net
from rig.kubernetes.api import OUTSIDE, patiently
from rig.system import Json, beyond_the_case
from rig.webhook import Receiver


def _ask(path: str, **parameters: object) -> Json:
    status, text = net.get(9090, f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}", OUTSIDE, 60)
    assert status == 200, text
    return json.loads(text)["data"]["result"]


def holds(query: str) -> list[Json]:
    """The series that a query returns now. There has to be one, so a comparison makes an assertion."""
    series: list[Json] = _ask("query", query=query)
    assert series, f"{query} returns nothing"
    return series


def now() -> float:
    """By Prometheus' clock."""
    return float(_ask("query", query="time()")[0])


@functools.cache
def receiver() -> Receiver:
    with beyond_the_case():
        return Receiver(9097, host="0.0.0.0")


def pages(status: str) -> list[Json]:
    """The case's notifications about any port."""
    return [alert for alert in _notifications() if "port" in alert["labels"] and alert["status"] == status]


def page(name: str, port: int, status: str = "firing") -> Json:
    """Waits until the latest notification of this alert for this port has this status."""

    def latest() -> Json:
        labels = {"alertname": name, "port": str(port)}
        alerts = [alert for alert in _notifications() if labels.items() <= alert["labels"].items()]
        assert alerts and alerts[-1]["status"] == status, f"{name} for {port} is not {status}"
        return alerts[-1]

    return patiently(latest)


def _notifications() -> list[Json]:
    return [alert for call in receiver().accepted for alert in call["alerts"]]
