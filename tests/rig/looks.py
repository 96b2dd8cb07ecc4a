"""Holds what an agent remembers against a look that keeps nothing, on the host as a case has left it."""

import os
import socket
import struct
from pathlib import Path

from rig.agent import Agent
from rig.system import Json, note

LARGEST_COMPARED = 50_000
"""Bytes of JSON. A look at thousands of ports takes a guest many seconds."""
NETLINK_NETFILTER = 12
NFT_GET_GENERATION = 10 << 8 | 16


def compare_cached_with_full(agent: Agent) -> None:
    host = _host()
    cached = _claims(agent)
    if cached is None:
        note("the looks are not compared: the agent lists too much, or nothing")
        return
    # A plan is made from a full look, and the next listing from what that has read.
    agent.text("reclaim", "1/tcp", status=None)
    full = _claims(agent)
    if _host() != host or full is None:
        note("the looks are not compared: the host has changed meanwhile")
        return
    assert cached == full, f"only cached: {cached - full}\nonly in a full look: {full - cached}"
    note(f"a cached look and a full one agree on {len(full)} claims")


def _claims(agent: Agent) -> set[str] | None:
    """Only what a look reads. States follow the clock, flows expire, and reservations come from an engine."""
    listing = agent.text("ports", "-o", "json", status=None)
    if listing.status != 0 or len(listing.out) > LARGEST_COMPARED:
        return None
    return {_facts(claim) for claim in listing.json["ports"] if claim["type"] in ("socket", "forward")}


def _facts(claim: Json) -> str:
    fields = (
        "type",
        "protocol",
        "port",
        "range",
        "address",
        "target",
        "holders",
        "listening",
        "rule",
        "foreign",
    )
    facts = {field: claim[field] for field in fields}
    facts["owner"] = claim["owner"] and claim["owner"]["id"]
    facts["owner_died"] = bool(claim["owner_died"])
    return str(facts)


def _host() -> object:
    """Changes when a process, a listener or a rule comes or goes, as they do while an engine cleans up."""
    pids = {name for name in os.listdir("/proc") if name.isdigit()}
    return pids, _listeners(), _rules_generation()


def _listeners() -> set[str]:
    """Their inodes."""
    tables = [table.read_text() for table in Path("/proc/net").glob("[tu][cd]p*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    listening_or_unconnected = ("0A", "07")
    return {row[9] for row in rows if row[3] in listening_or_unconnected}


def _rules_generation() -> bytes | None:
    # Asking would load the module, which the next case may need to be absent.
    if not Path("/sys/module/nf_tables").exists():
        return None
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER) as netlink:
        netlink.send(struct.pack("IHH12x", 20, NFT_GET_GENERATION, 1))
        return netlink.recv(4096)[24:28]  # the first attribute, after both headers
