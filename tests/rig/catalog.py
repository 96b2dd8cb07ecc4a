"""How a case is declared, and on which guests it runs."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

Body = Callable[[], None]


@dataclass(frozen=True)
class Guest:
    kernel: Literal["5.10", "6.1", "6.12", "newest"] = "6.12"
    cgroups: Literal["v2", "hybrid", "v1"] = "v2"
    init: Literal["bare", "systemd"] = "systemd"
    docker: Literal["20.10", "26", "newest"] = "26"
    extra: Literal[
        "none",
        "nomad",
        "runsc",
        "incus",
        "firewalld",
        "firewalls",
        "compose",
        "lockdown",
        "dist",
        "kubernetes",
        "kubernetes-1.17",
    ] = "none"
    """A program that the image lacks, and that xtask fetches or builds."""
    arch: Literal["amd64", "arm64", "armv7", "ppc64le", "s390x"] = "amd64"


SYSTEMD = Guest()
"""Has the container engines, which start when a case asks for them."""

BARE = Guest(init="bare")
"""No systemd and no engines, and therefore quick."""

OTHER_KERNELS = (Guest("5.10", init="bare"), Guest("6.1", init="bare"), Guest("newest", init="bare"))

OTHER_HOSTS = (
    Guest("5.10", cgroups="hybrid", docker="20.10"),
    Guest("6.1", cgroups="v1"),
    Guest("newest", docker="newest"),
)


def with_probes_elsewhere(guest: Guest) -> tuple[Guest, ...]:
    """The same guest on each other 64-bit architecture. arm64's 6.1 and s390x lack fexit."""
    return (
        replace(guest, arch="arm64"),
        replace(guest, arch="arm64", kernel="6.1"),
        replace(guest, arch="ppc64le", kernel="newest"),
        replace(guest, arch="s390x", kernel="newest"),
    )


def elsewhere(guest: Guest) -> tuple[Guest, ...]:
    """The same guest on all other architectures. On armv7 the agent polls."""
    return (*with_probes_elsewhere(guest), replace(guest, arch="armv7"))


@dataclass(frozen=True)
class Case:
    name: str
    body: Body
    guests: Sequence[Guest]
    wide_guests: Sequence[Guest]
    seconds: int

    @property
    def is_lookalike(self) -> bool:
        return "/ok-" in self.name

    @property
    def alarmist_guests(self) -> Sequence[Guest]:
        """A look-alike meets the alarmist on the first of its guests."""
        return [*self.guests, *self.wide_guests][:1] if self.is_lookalike else []


_cases: dict[str, Case] = {}


def case(*guests: Guest, wide: Sequence[Guest] = (), seconds: int = 300) -> Callable[[Body], Body]:
    """Declares a case that CI runs on `guests`, and `cargo xtask test --wide` on `wide`."""

    def declare(body: Body) -> Body:
        name = f"{body.__module__.removeprefix('cases.')}/{body.__name__}".replace("_", "-")
        if name in _cases or not (guests or wide):
            raise ValueError(f"{name} needs a name of its own and a guest")
        _cases[name] = Case(name, body, guests, wide, seconds)
        return body

    return declare


def find(name: str) -> Case:
    importlib.import_module(f"cases.{name.partition('/')[0].replace('-', '_')}")
    return _cases[name]


def everything() -> list[Case]:
    for topic in pkgutil.iter_modules(importlib.import_module("cases").__path__):
        importlib.import_module(f"cases.{topic.name}")
    return sorted(_cases.values(), key=lambda found: found.name.partition("/")[0])
