"""Pieces of queries."""

from panels import ON


def growth(counter: str, window: str = "$__rate_interval") -> str:
    """A port's series begins with its first count, which `increase` alone would leave out."""
    series = f"{counter}{{{ON}}}"
    return f"({series} unless {series} offset {window}) or increase({series}[{window}])"


def labelled(series: str, label: str, text: str) -> str:
    return f'label_replace({series}, "{label}", "{text}", "", "")'


def rewritten(series: str, label: str, pattern: str, text: str) -> str:
    """Leaves a label that does not fit the pattern as it is."""
    return f'label_replace({series}, "{label}", "{text}", "{label}", "{pattern}")'


def joined(series: str, label: str, separator: str, *parts: str) -> str:
    quoted = ", ".join(f'"{word}"' for word in (label, separator, *parts))
    return f"label_join({series}, {quoted})"
