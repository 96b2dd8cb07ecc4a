"""The benchmark's table."""

from rig.screen import take

screen = take()
missed: list[str] = []


def row(what: str, value: float, unit: str, at_most: float | None = None) -> None:
    verdict = "" if at_most is None else _verdict(what, value, at_most)
    print(f"{what:<52}{_number(value):>8} {unit:<9}{verdict}", file=screen)


def against(what: str, value: float, unit: str, peer: str, peers: float, at_most: float | None) -> None:
    """A figure whose target is a multiple of a peer's."""
    ratio = value / peers
    verdict = "" if at_most is None else _verdict(what, ratio, at_most)
    comparison = f"{ratio:.3f} times {_number(peers)} ({peer})"
    print(f"{what:<52}{_number(value):>8} {unit:<9}{comparison:<36}{verdict}", file=screen)


def _verdict(what: str, value: float, at_most: float) -> str:
    if value <= at_most:
        return f"ok, at most {at_most:g}"
    missed.append(what)
    return f"MISSED, at most {at_most:g}"


def _number(value: float) -> str:
    return f"{value:.3f}" if value < 1 else f"{value:.2f}" if value < 100 else f"{value:.0f}"
