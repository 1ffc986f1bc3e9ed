"""Prometheus's text format, for values that are kept elsewhere.

A router reads the page twenty times a second, on the event loop that serves the streams.
prometheus_client takes several times as long to write it, since it checks every name each time.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from despina.protocol.latency import Histogram

Labels = tuple[tuple[str, str], ...]
Sample = tuple[str, Labels, float]  # The text is what follows the metric's name, such as "_sum".


class Metric(NamedTuple):
    name: str
    meaning: str
    kind: str
    samples: list[Sample]
    labels: Labels = ()  # Of all its samples.


def single(name: str, meaning: str, kind: str, value: float, **labels: str) -> Metric:
    return Metric(name, meaning, kind, [("", tuple(labels.items()), value)])


def labelled(name: str, meaning: str, kind: str, label: str, values: Mapping[str, float]) -> Metric:
    return Metric(name, meaning, kind, [("", ((label, key),), x) for key, x in values.items()])


def histogram(name: str, meaning: str, counted: Histogram) -> Metric:
    samples = histogram_samples(counted.bounds, counted.counts, counted.total)
    return Metric(name, meaning, "histogram", samples)


def histogram_samples(bounds: Sequence[float], counts: list[int], total: float) -> list[Sample]:
    """`counts` are those up to each bound, and beyond the last."""
    buckets = zip([*map(str, bounds), "+Inf"], accumulate(counts), strict=True)
    samples: list[Sample] = [("_bucket", (("le", bound),), count) for bound, count in buckets]
    return [*samples, ("_count", (), sum(counts)), ("_sum", (), total)]


def with_labels(metrics: Iterable[Metric], **labels: str) -> list[Metric]:
    return [each._replace(labels=tuple(labels.items())) for each in metrics]


def render(metrics: Iterable[Metric]) -> str:
    """Metrics with the same name become one family."""
    families: dict[str, list[str]] = {}
    for name, meaning, kind, samples, shared in metrics:
        if name not in families:
            families[name] = [f"# HELP {name} {_escaped(meaning)}\n# TYPE {name} {kind}\n"]
        families[name] += [
            f"{name}{suffix}{_label_set(shared + labels)} {float(value)}\n"
            for suffix, labels, value in samples
        ]
    return "".join(map("".join, families.values()))


@lru_cache(2**14)
def _label_set(labels: Labels) -> str:
    values = ((name, _escaped(value).replace('"', r"\"")) for name, value in sorted(labels))
    return "{" + ",".join(f'{name}="{value}"' for name, value in values) + "}" if labels else ""


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")
