"""A scrape of /metrics. A line that is not well formed fails the case."""

import re

LABEL = r'(\w+)="((?:[^"\\\n]|\\["\\n])*)"'
SAMPLE = re.compile(rf"(?P<name>\w+)(?:\{{(?P<labels>(?:{LABEL},?)*)\}})? (?P<value>\S+)")


class Metrics:
    def __init__(self, text: str):
        self.text = text
        self.samples: list[tuple[str, dict[str, str], float]] = []
        for line in text.removesuffix("\n").split("\n"):
            if not line.startswith("#"):
                sample = SAMPLE.fullmatch(line)
                assert sample, f"not a sample: {line!r}"
                labels = dict(re.findall(LABEL, sample["labels"] or ""))
                self.samples.append((sample["name"], labels, float(sample["value"])))

    def series(self, name: str, **wanted: object) -> list[tuple[dict[str, str], float]]:
        return [
            (labels, value)
            for found, labels, value in self.samples
            if found == name and all(labels.get(key) == str(text) for key, text in wanted.items())
        ]

    def total(self, name: str, **wanted: object) -> float:
        """The sum of the series with these labels. There has to be one."""
        series = self.series(name, **wanted)
        assert series, f"no series {name} {wanted}"
        return sum(value for _, value in series)

    def sources_down(self) -> set[str]:
        return {labels["source"] for labels, up in self.series("portleak_source_up") if not up}
