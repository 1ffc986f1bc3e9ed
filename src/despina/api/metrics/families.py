"""Making Prometheus metric families from values that are kept elsewhere."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily

from despina.protocol.latency import Histogram


def single(
    name: str, meaning: str, kind: str, value: float, labels: dict[str, str] | None = None
) -> Metric:
    metric = Metric(name, meaning, kind)
    metric.add_sample(name + "_total" * (kind == "counter"), labels or {}, value)
    return metric


def labelled(name: str, meaning: str, kind: str, label: str, values: Mapping[str, float]) -> Metric:
    metric = Metric(name, meaning, kind)
    for key, value in values.items():
        metric.add_sample(name + "_total" * (kind == "counter"), {label: key}, value)
    return metric


def histogram(name: str, meaning: str, counted: Histogram) -> Metric:
    cumulative = buckets(counted.bounds, counted.counts)
    return HistogramMetricFamily(name, meaning, cumulative, counted.total)


def buckets(bounds: Sequence[float], counts: list[int]) -> list[tuple[str, int]]:
    return list(zip([*map(str, bounds), "+Inf"], accumulate(counts), strict=True))


def merged(by_model: Iterable[tuple[dict[str, str], Iterable[Metric]]]) -> Iterable[Metric]:
    """One family for each name, in which each model's samples have that model's labels."""
    families: dict[str, Metric] = {}
    for labels, metrics in by_model:
        for metric in metrics:
            family = families.setdefault(
                metric.name, Metric(metric.name, metric.documentation, metric.type)
            )
            for sample in metric.samples:
                family.add_sample(sample.name, labels | sample.labels, sample.value)
    return families.values()
