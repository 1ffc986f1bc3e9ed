"""The metrics that Python models define. Instances that define the same one share it."""

import bisect
import re
from dataclasses import dataclass, field

from despina.errors import InvalidRequest

Labels = tuple[tuple[str, str], ...]
_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")


@dataclass
class Series:
    bounds: list[float]
    counts: list[int]  # Of a histogram: up to each bound, and beyond the last.
    value: float = 0.0  # Of a histogram: the sum.


@dataclass
class Family:
    description: str
    kind: str
    series: dict[Labels, Series] = field(default_factory=dict)


class CustomMetrics:
    def __init__(self) -> None:
        self.families: dict[str, Family] = {}

    def add(
        self, name: str, description: str, kind: str, labels: dict[str, str], bounds: list[float]
    ) -> None:
        if bad := [each for each in (name, *labels) if not _NAME.fullmatch(each)]:
            raise InvalidRequest(f"{bad[0]!r} is no Prometheus name. Use letters, digits and _.")
        if bounds != sorted(set(bounds)):
            raise InvalidRequest(f"The buckets of {name} must rise.")
        family = self.families.setdefault(name, Family(description, kind))
        if family.kind != kind:
            raise InvalidRequest(f"The metric {name} is already a {family.kind}. Rename it.")
        family.series.setdefault(_key(labels), Series(bounds, [0] * (len(bounds) + 1)))

    def value(self, name: str, labels: dict[str, str]) -> float:
        return self.families[name].series[_key(labels)].value

    def measure(self, name: str, labels: dict[str, str], operation: str, value: float) -> None:
        series = self.families[name].series[_key(labels)]
        series.value = value if operation == "set" else series.value + value
        if operation == "observe":
            series.counts[bisect.bisect_left(series.bounds, value)] += 1


def _key(labels: dict[str, str]) -> Labels:
    return tuple(sorted(labels.items()))
