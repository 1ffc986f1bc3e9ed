"""Custom metrics in `triton_python_backend_utils`. The server keeps the values."""

from collections.abc import Mapping, Sequence

from despina.python_backend import wire
from despina.python_backend.link import Link
from despina.python_backend.values import TritonModelException

_OPERATIONS = {
    "counter": ("increment", "value"),
    "gauge": ("increment", "set", "value"),
    "histogram": ("observe",),
}


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = _OPERATIONS

    def __init__(self, name: str, description: str, kind: str) -> None:
        if kind not in _OPERATIONS:
            raise TritonModelException("kind must be MetricFamily.COUNTER, GAUGE or HISTOGRAM.")
        self._name, self._description, self._kind = str(name), str(description), kind

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> "Metric":
        if (buckets is None) == (self._kind == "histogram"):
            raise TritonModelException("A histogram needs buckets, and no other metric takes any.")
        named = {str(key): str(value) for key, value in (labels or {}).items()}
        bounds = [float(bound) for bound in buckets or ()]
        Link.current.query("add_metric", self._name, self._description, self._kind, named, bounds)
        return Metric(self._name, self._kind, named)


class Metric:
    def __init__(self, name: str, kind: str, labels: dict[str, str]) -> None:
        self._name, self._kind, self._labels = name, kind, labels

    def increment(self, value: float) -> None:
        if self._kind == "counter" and not value >= 0:
            raise TritonModelException(f"The counter {self._name} cannot go down.")
        self._measure("increment", value)

    def set(self, value: float) -> None:
        self._measure("set", value)

    def observe(self, value: float) -> None:
        self._measure("observe", value)

    def value(self) -> float:
        self._check("value")
        return float(Link.current.query("metric_value", self._name, self._labels))

    def _measure(self, operation: str, value: float) -> None:
        self._check(operation)
        Link.current.send(wire.Measurement(self._name, self._labels, operation, float(value)))

    def _check(self, operation: str) -> None:
        if operation not in _OPERATIONS[self._kind]:
            raise TritonModelException(
                f"{self._name} is a {self._kind}, which has no {operation}()."
            )
