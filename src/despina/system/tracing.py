"""OpenTelemetry spans. Unless `exporting` is entered there are none, and nothing is imported."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import TYPE_CHECKING, Any

from despina.errors import DespinaError, StartupError

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

# Set and never reset, unlike OpenTelemetry's own: a stream may end in another task than it began.
current_span: "ContextVar[Span | None]" = ContextVar("span", default=None)

_PROTOCOL_VARIABLE = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}
_LAST_EXPORT_S = 3

_tracer: "Tracer | None" = None


@asynccontextmanager
async def exporting(endpoint: str) -> AsyncIterator[None]:
    """A thread sends the spans in batches, and drops them if the collector falls behind."""
    global _tracer
    if not (kind := _EXPORTERS.get(os.environ.get(_PROTOCOL_VARIABLE, "grpc"))):
        raise StartupError(f"{_PROTOCOL_VARIABLE} must be {' or '.join(_EXPORTERS)}.")
    try:
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporter = import_module(f"opentelemetry.exporter.otlp.proto.{kind}.trace_exporter")
    except ImportError as error:
        raise StartupError(f"{error}. For traces, install despina's extra otel.") from None
    os.environ.setdefault("OTEL_SERVICE_NAME", "despina")
    provider = TracerProvider(shutdown_on_exit=False)
    plain = endpoint.replace("grpc://", "http://", 1)  # As vLLM's users write it.
    provider.add_span_processor(BatchSpanProcessor(exporter.OTLPSpanExporter(plain)))
    _tracer = provider.get_tracer("despina")
    try:
        yield
    finally:
        _tracer, last = None, asyncio.create_task(asyncio.to_thread(provider.shutdown))
        await asyncio.wait([last], timeout=_LAST_EXPORT_S)


def is_on() -> bool:
    return _tracer is not None


@contextmanager
def request_span(name: str, headers: Mapping[str, str]) -> Iterator["Span"]:
    """It continues the trace in the headers, if they have one."""
    from opentelemetry.propagate import extract
    from opentelemetry.trace import SpanKind

    assert _tracer
    current_span.set(span := _tracer.start_span(name, extract(headers), SpanKind.SERVER))
    try:
        yield span
    except DespinaError as error:
        mark_failed(span, error.code)
        raise
    finally:
        current_span.set(None)
        span.end()


def child_span(name: str, parent: "Span | None", **details: Any) -> "Span | None":
    """None unless the parent is open, and has been sampled."""
    if not (parent and _tracer and parent.is_recording()):
        return None
    from opentelemetry.trace import set_span_in_context

    return _tracer.start_span(name, set_span_in_context(parent), **details)


def mark_failed(span: "Span", kind: str) -> None:
    """An error's text may quote a prompt, so only its kind is sent."""
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)
