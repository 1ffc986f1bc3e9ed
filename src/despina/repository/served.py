"""The wrapper through which every caller reaches a model."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, nullcontext
from time import monotonic_ns
from typing import Self

from despina.errors import DespinaError, InvalidRequest, Unavailable, Unsupported
from despina.protocol.tensors import Array
from despina.repository.classification import Labels, top_classes
from despina.repository.device_tensor import any_on_device, on_host
from despina.repository.model import LONE_FINAL, InferRequest, InferResponse, Model, Responses
from despina.repository.signature import Signature
from despina.repository.statistics import FailureReason, Statistics
from despina.system import tracing

logger = logging.getLogger(__name__)

_NO_SPAN = nullcontext()


class ServedModel:
    """One version of a model, with its requests validated and counted."""

    def __init__(self, model: Model, version: int = 1, labels: Labels | None = None) -> None:
        self.model, self.labels = model, labels or {}
        self.name: str = model.config.name
        self.version = str(version)
        self.signature = Signature(model.config)
        self.statistics = Statistics()
        self.in_flight: dict[int, InferRequest] = {}

    @property
    def pending_requests(self) -> int:
        return sum(not request.started_ns for request in self.in_flight.values())

    def require_unary(self) -> None:
        if self.model.needs_stream:
            raise Unsupported(
                f"Model '{self.name}' is decoupled, so it may send any number of responses. Call "
                "it on a gRPC stream or by generate_stream."
            )

    async def infer(self, request: InferRequest) -> Responses:
        """The model's responses, of which exactly the last is final. Errors are responses too.

        Close the iterator to cancel the request.
        """
        last = LONE_FINAL
        try:
            # The count comes before the last response, so a client that has it finds it counted.
            with _RequestScope(self, request) as scope:
                if any_on_device(request.inputs) and not self.model.takes_device_tensors:
                    request.inputs = await on_host(request.inputs)
                async with aclosing(self.model.infer(request)) as responses:
                    async for response in responses:
                        scope.error = scope.error or response.error
                        if self._needs_fetching(request, response):
                            response.outputs = await on_host(response.outputs)
                        if request.classes and response.outputs:
                            response.outputs = await self._classified(request, response.outputs)
                        if response.final:
                            last = response
                            break
                        with scope.outside() if scope.span else _NO_SPAN:
                            yield response
        except DespinaError as error:
            last = InferResponse({}, final=True, error=error)
        yield last

    async def infer_once(self, request: InferRequest) -> InferResponse:
        """The only response to a unary request. Errors are raised."""
        request.unary = True
        with _RequestScope(self, request):
            if any_on_device(request.inputs) and not self.model.takes_device_tensors:
                request.inputs = await on_host(request.inputs)
            response = await self.model.infer_once(request)
            if self._needs_fetching(request, response):
                response.outputs = await on_host(response.outputs)
            if request.classes:
                response.outputs = await self._classified(request, response.outputs)
            return response

    async def _classified(
        self, request: InferRequest, outputs: dict[str, Array]
    ) -> dict[str, Array]:
        batched = self.signature.max_batch_size > 0
        return outputs | {
            name: await asyncio.to_thread(
                top_classes, name, outputs[name], count, self.labels.get(name, ()), batched
            )
            for name, count in request.classes.items()
            if name in outputs
        }

    def _needs_fetching(self, request: InferRequest, response: InferResponse) -> bool:
        """Shapes the outputs as they were asked for, and tells if any must leave a GPU."""
        if not (outputs := response.outputs):
            return False
        if request.outputs:
            outputs = {name: each for name, each in outputs.items() if name in request.outputs}
        response.outputs = self.signature.reshaped_outputs(outputs)
        return not request.device_outputs and any_on_device(outputs)


class _RequestScope:
    """Validates a request on entry, and counts it once on exit. In between, its span is current."""

    __slots__ = ("_checked_ns", "_parent", "_received_ns", "_request", "_served", "error", "span")

    def __init__(self, served: ServedModel, request: InferRequest) -> None:
        self._served, self._request = served, request
        self.error: BaseException | None = None

    def __enter__(self) -> Self:
        served, request, self._received_ns = self._served, self._request, monotonic_ns()
        try:
            request.rows = served.signature.check(request)
        except InvalidRequest:
            served.statistics.record_failure("OTHER", monotonic_ns() - self._received_ns)
            raise
        request.inputs = served.signature.reshaped_inputs(request.inputs)
        served.in_flight[id(request)] = request
        self._checked_ns, self._parent = monotonic_ns(), tracing.current_span.get()
        self.span = tracing.child_span(served.name, self._parent)
        if self.span:
            tracing.current_span.set(self.span)
        return self

    @contextmanager
    def outside(self) -> Iterator[None]:
        """For a yield, during which the caller runs in this context."""
        tracing.current_span.set(self._parent)
        yield
        tracing.current_span.set(self.span)

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        served, request, now_ns = self._served, self._request, monotonic_ns()
        del served.in_flight[id(request)]
        error = self.error or raised
        if self.span:
            if isinstance(error, Exception):
                tracing.mark_failed(self.span, getattr(error, "code", DespinaError.code))
            self.span.end()
            tracing.current_span.set(self._parent)
        if error:
            served.statistics.record_failure(_reason(error), now_ns - self._received_ns)
            if isinstance(raised, Exception) and not isinstance(raised, DespinaError):
                logger.error("Model '%s' failed on a request.", served.name, exc_info=raised)
                raise DespinaError(f"Model '{served.name}' failed. The server's log has the cause.")
            return
        if not request.nested:
            served.statistics.client_success.add(now_ns - self._received_ns)
        started_ns = request.started_ns or self._checked_ns
        served.statistics.record_success(
            request.rows,
            request.rows if request.executed_rows is None else request.executed_rows,
            input_ns=self._checked_ns - self._received_ns,
            queue_ns=started_ns - self._checked_ns,
            infer_ns=now_ns - started_ns,
            output_ns=monotonic_ns() - now_ns,
        )


def _reason(error: BaseException) -> FailureReason:
    if isinstance(error, Unavailable):
        return "REJECTED"
    return "BACKEND" if isinstance(error, Exception) else "CANCELED"


async def wait_while(is_busy: Callable[[], bool], timeout_s: float) -> None:
    """For shutting down and unloading, which are rare enough to poll."""
    deadline = monotonic_ns() + timeout_s * 1e9
    while is_busy() and monotonic_ns() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
