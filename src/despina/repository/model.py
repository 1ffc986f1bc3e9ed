"""The interface of a servable model: a request of tensors in, a stream of responses out."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import msgspec
from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.errors import DespinaError, InvalidRequest
from despina.protocol.generation import TokenGenerator
from despina.protocol.tensors import Array
from despina.python_backend.wire import Parameters


class InferRequest(msgspec.Struct):
    inputs: dict[str, Array]  # They may be read-only views of the message that brought them.
    outputs: Sequence[str] = ()  # Empty means all.
    id: str = ""  # The client's own, which need not be unique.
    parameters: Parameters = {}
    classes: dict[str, int] = {}  # By output, how many of its top classes to give in its place.
    unary: bool = False  # The caller can take only one response.
    device_outputs: bool = False  # The caller can take `DeviceTensor`s.
    nested: bool = False  # It comes from an ensemble or a model, and not from a client.
    rows: int = 1  # Set when it is validated.
    # If the model batches requests: the batch's rows on one of them, and 0 on the others.
    executed_rows: int | None = None
    # The model sets this, by `time.monotonic_ns`, when the request stops waiting for its turn.
    started_ns: int = 0

    def mark_started(self) -> None:
        self.started_ns = time.monotonic_ns()


class InferResponse(msgspec.Struct):
    """The collector must track it: an error that is raised refers back to it through its frames."""

    outputs: dict[str, Array]
    final: bool = False
    parameters: Parameters | None = None
    error: DespinaError | None = None  # Instead of outputs. It ends the request only if `final`.


# The end of a request, told on its own. Clients can tell it from a final response with no tensors.
LONE_FINAL = InferResponse({}, final=True)

Responses = AsyncGenerator[InferResponse, None]


class Model(ABC):
    """Anything that can be served. `ServedModel` adds validation and statistics to it."""

    config: ModelConfig
    engine: TokenGenerator | None = None  # The one whose metrics go under this model's name.
    takes_device_tensors = False  # Its inputs may be `DeviceTensor`s. Any model's outputs may be.
    merges_responses = False  # Unread responses merge into fewer, larger ones.

    @property
    @abstractmethod
    def ready(self) -> bool: ...

    @property
    def restarts(self) -> int:
        """Of its processes."""
        return sum(each.restarts for each in self.engine.workers) if self.engine else 0

    @property
    def needs_stream(self) -> bool:
        """Whether /infer and ModelInfer are refused, since they carry exactly one response."""
        return bool(self.config.model_transaction_policy.decoupled)

    @abstractmethod
    def infer(self, request: InferRequest) -> Responses:
        """Answer a request that fits the config, up to a final response or a `DespinaError`.

        Closing the iterator cancels the work. A slow reader must delay nobody else.
        """

    async def infer_once(self, request: InferRequest) -> InferResponse:
        """The same, for a caller that takes exactly one response. Errors are raised."""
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
            gave = "several responses" if answers else "no response"
            raise InvalidRequest(
                f"Model '{self.config.name}' gave {gave}, and this route carries exactly one. Use "
                "generate_stream or a gRPC stream, or set stream to false."
            )
        return answers[0]
