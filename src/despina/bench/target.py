"""A model under load, whatever its protocol."""

from array import array
from dataclasses import dataclass
from typing import Literal, Protocol

Prompt = str | list[int]
Route = Literal["completions", "chat", "grpc"]
# Where output token counts come from. Never from chunks, as one may hold several tokens.
CountedBy = Literal["usage", "ids", "forced_length"]

CONNECT_TIMEOUT_S = 15


class RequestFailed(Exception):
    """The message is the cause: one line, the same for requests that failed alike."""

    def __init__(self, cause: str) -> None:
        line = " ".join(cause.split())
        super().__init__(line if len(line) <= 300 else line[:300] + "...")


@dataclass(frozen=True, slots=True)
class Reply:
    chunk_times: "array[float]"  # Of each streamed chunk that held output, by `perf_counter`.
    prompt_tokens: int | None  # None where the protocol does not tell.
    output_tokens: int


class Target(Protocol):
    route: Route
    model: str
    takes_ids: bool
    streaming: bool
    counted_by: CountedBy
    warnings: list[str]

    async def warm_up(self, prompt: Prompt, output_tokens: int) -> None:
        """Make one untimed request, to learn how the server counts. Raises `RequestFailed`."""

    async def generate(self, prompt: Prompt, output_tokens: int) -> Reply:
        """Ask for exactly `output_tokens`, greedily. Raises `RequestFailed`."""
