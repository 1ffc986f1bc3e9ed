"""The servable model seam: a request of tensors in, a stream of responses out."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence

import msgspec
from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.errors import DespinaError
from despina.generation import TokenGenerator
from despina.repository.tensors import Tensor

Parameters = dict[str, bool | int | float | str]


class InferRequest(msgspec.Struct):
    inputs: dict[str, Tensor]  # They may be read-only views of the message that brought them.
    outputs: Sequence[str] = ()  # Those wanted. None named means all.
    id: str = ""  # The client's own, which need not be unique.
    parameters: Parameters = {}
    unary: bool = False  # The caller can take only one response.
    # The model sets this, by `time.monotonic_ns`, when the request stops waiting for its turn.
    started_ns: int = 0

    def mark_started(self) -> None:
        self.started_ns = time.monotonic_ns()


class InferResponse(msgspec.Struct, gc=False):
    outputs: dict[str, Tensor]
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

    @property
    @abstractmethod
    def ready(self) -> bool: ...

    @abstractmethod
    def infer(self, request: InferRequest) -> Responses:
        """Answer a request that fits the config, up to a final response or a `DespinaError`.

        Closing the iterator cancels the work. A slow reader must delay nobody else.
        """
