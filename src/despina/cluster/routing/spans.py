"""A generation's spans, from the times that its engine has measured."""

from itertools import pairwise
from typing import TYPE_CHECKING, Self

from despina.errors import DespinaError
from despina.protocol.generation import GenerateRequest, Generation, Measures, TokenDelta
from despina.system import tracing

if TYPE_CHECKING:
    from opentelemetry.trace import Span


class TracedGeneration:
    """With several samples, the phases begin with the first to have a token, and end with all."""

    def __init__(self, generation: Generation, request: GenerateRequest, span: "Span") -> None:
        self._generation, self._span = generation, span
        self._open, self._num_tokens = set(range(request.num_samples)), 0
        self._first: Measures | None = None
        self._last_token_ns = 0
        span.set_attribute("gen_ai.usage.prompt_tokens", len(request.prompt))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TokenDelta:
        try:
            delta = await self._generation.__anext__()
        except DespinaError as error:
            tracing.mark_failed(self._span, error.code)
            self._end(None)
            raise
        self._num_tokens += len(delta.token_ids)
        if measures := delta.measures:
            self._first = self._first or measures
            self._last_token_ns = max(self._last_token_ns, measures.last_token_time_ns)
        if delta.finish_reason:
            self._end(delta.sample)
        return delta

    def cancel(self, sample: int | None = None) -> None:
        self._generation.cancel(sample)
        self._end(sample)

    def _end(self, sample: int | None) -> None:
        self._open -= self._open if sample is None else {sample}
        if self._open or not self._span.is_recording():
            return
        if first := self._first:
            times = first.arrival_time_ns, first.first_scheduled_time_ns, first.first_token_time_ns
            phases = pairwise([*times, self._last_token_ns])
            for name, (start, end) in zip(("queue", "prefill", "decode"), phases, strict=True):
                if span := tracing.child_span(name, self._span, start_time=start):
                    span.end(end)
        self._span.set_attribute("gen_ai.usage.completion_tokens", self._num_tokens)
        self._span.end()
