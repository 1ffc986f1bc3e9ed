"""The one door through which every caller reaches a model."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import aclosing, suppress
from time import monotonic_ns

from despina.errors import DespinaError, InvalidRequest, Unavailable, Unsupported
from despina.repository.device_tensor import any_on_device, on_host
from despina.repository.model import LONE_FINAL, InferRequest, InferResponse, Model, Responses
from despina.repository.signature import Signature
from despina.repository.statistics import FailureReason, Statistics
from despina.tensors import Array

logger = logging.getLogger(__name__)


class ServedModel:
    """One version of a model, with its requests validated and counted."""

    def __init__(self, model: Model, version: int = 1) -> None:
        self.model = model
        self.name: str = model.config.name
        self.version = str(version)
        self.signature = Signature(model.config)
        self.statistics = Statistics()
        self._in_flight: dict[int, InferRequest] = {}
        self.idle = asyncio.Event()
        self.idle.set()

    @property
    def pending_requests(self) -> int:
        return sum(not request.started_ns for request in self._in_flight.values())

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
        received_ns = monotonic_ns()
        try:
            request.rows = self.signature.check(request)
            request.inputs = self.signature.reshaped_inputs(request.inputs)
        except InvalidRequest as error:
            self.statistics.record_failure("OTHER", monotonic_ns() - received_ns)
            yield InferResponse({}, final=True, error=error)
            return

        checked_ns = monotonic_ns()
        failure: FailureReason | None = None
        last = LONE_FINAL
        self._in_flight[id(request)] = request
        self.idle.clear()
        try:
            if not self.model.takes_device_tensors and any_on_device(request.inputs):
                request.inputs = await on_host(request.inputs)
            async with aclosing(self.model.infer(request)) as responses:
                async for response in responses:
                    if response.outputs:
                        outputs = self.signature.reshaped_outputs(_requested(response, request))
                        if not request.device_outputs and any_on_device(outputs):
                            outputs = await on_host(outputs)
                        response.outputs = outputs
                    if response.final:
                        last = response
                        break
                    if response.error:
                        failure = "BACKEND"
                    yield response
        except DespinaError as error:
            last = InferResponse({}, final=True, error=error)
        except Exception:
            logger.exception("Model '%s' failed on a request.", self.name)
            bug = DespinaError(f"Model '{self.name}' failed. The server's log has the cause.")
            last = InferResponse({}, final=True, error=bug)
        except BaseException:
            self.statistics.record_failure(failure or "CANCELED", monotonic_ns() - received_ns)
            raise
        finally:
            del self._in_flight[id(request)]
            if not self._in_flight:
                self.idle.set()

        # The count comes before the last response, so a client that has it finds it counted.
        finished_ns = monotonic_ns()
        if last.error:
            failure = "REJECTED" if isinstance(last.error, Unavailable) else "BACKEND"
        if failure:
            self.statistics.record_failure(failure, finished_ns - received_ns)
        else:
            started_ns = request.started_ns or checked_ns
            self.statistics.record_success(
                request.rows,
                request.rows if request.executed_rows is None else request.executed_rows,
                input_ns=checked_ns - received_ns,
                queue_ns=started_ns - checked_ns,
                infer_ns=finished_ns - started_ns,
                output_ns=monotonic_ns() - finished_ns,
            )
        yield last

    async def infer_once(self, request: InferRequest) -> InferResponse:
        """The only response to a unary request. Errors are raised."""
        request.unary = True
        answers: list[InferResponse] = []
        async with aclosing(self.infer(request)) as responses:
            async for response in responses:
                if response.error:
                    raise response.error
                if response is not LONE_FINAL:
                    answers.append(response)
                if len(answers) > 1:
                    break
        if len(answers) != 1:
            raise InvalidRequest(
                f"Model '{self.name}' gave {'several responses' if answers else 'no response'}, "
                "and this route carries exactly one. Use generate_stream or a gRPC stream, or "
                "set stream to false."
            )
        return answers[0]


async def wait_until_idle(models: Sequence[ServedModel], timeout_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while busy := [served for served in models if not served.idle.is_set()]:
                await busy[0].idle.wait()


def _requested(response: InferResponse, request: InferRequest) -> dict[str, Array]:
    if not request.outputs:
        return response.outputs
    return {name: each for name, each in response.outputs.items() if name in request.outputs}
