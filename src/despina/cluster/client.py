"""A token generator whose engine is at the other end of a socket."""

import asyncio
import socket
from collections.abc import Callable
from typing import Self

from despina.errors import StartupError, Unavailable
from despina.generation import (
    EngineInfo,
    EngineStats,
    GenerateRequest,
    Generation,
    Logprob,
    TokenDelta,
    validate,
)
from despina.latency import Latencies
from despina.messages import (
    Cancel,
    Failed,
    FromEngine,
    MessageReader,
    Progress,
    Ready,
    StepOutput,
    Submit,
    ToEngine,
    encode,
)

_ENGINE_LOST = "The engine has stopped. See the server's log, and start it again."


class EngineClient(asyncio.Protocol):
    """Belongs to the event loop that connected it."""

    info: EngineInfo

    def __init__(self, on_progress: Callable[[Progress], None]) -> None:
        self.stats = EngineStats()
        self.latencies = Latencies()
        self.ready = False
        self._on_progress = on_progress
        self._reader = MessageReader[FromEngine](FromEngine)
        self._started = asyncio.get_running_loop().create_future()
        self._closed = asyncio.Event()
        self._generations: dict[int, _Generation] = {}  # By sequence id, until it ends.
        self._next_id = 0

    @classmethod
    async def connect(
        cls, engine: socket.socket, on_progress: Callable[[Progress], None] = lambda _: None
    ) -> Self:
        """Wait until the engine is ready, or raise `StartupError`."""
        loop = asyncio.get_running_loop()
        _, client = await loop.create_connection(lambda: cls(on_progress), sock=engine)
        try:
            await client._started
        except BaseException:
            client.close()
            raise
        return client

    def generate(self, request: GenerateRequest) -> Generation:
        if not self.ready:
            raise Unavailable(_ENGINE_LOST)
        validate(request, self.info)
        ids = range(self._next_id, self._next_id + request.num_samples)
        self._send(Submit(ids.start, request))
        self._next_id = ids.stop
        self.latencies.submitted(ids)
        generation = _Generation(ids, self._cancel)
        self._generations.update(dict.fromkeys(ids, generation))
        return generation

    def close(self) -> None:
        self.ready = False
        self._transport.abort()

    async def wait_closed(self) -> None:
        """Return once the connection has ended, by `close` or by the engine's death."""
        await self._closed.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            if isinstance(message, StepOutput):
                self._deliver(message)
            elif self._started.done():
                continue  # Whoever waited for the start has given up.
            elif isinstance(message, Progress):
                self._on_progress(message)
            elif isinstance(message, Ready):
                self.info, self.ready = message.info, True
                self._started.set_result(None)
            elif isinstance(message, Failed):
                self._started.set_exception(StartupError(message.message))

    def connection_lost(self, exc: Exception | None) -> None:
        self.ready = False
        self.stats = EngineStats()
        if not self._started.done():
            self._started.set_exception(
                StartupError(
                    "The engine's process ended while it was starting. If it printed nothing, the "
                    "system probably ran out of memory: try a smaller model or --kv-cache-tokens."
                )
            )
        for generation in set(self._generations.values()):
            generation.lose()
        self._generations.clear()
        self._closed.set()

    def _send(self, message: ToEngine) -> None:
        self._transport.write(encode(message))

    def _cancel(self, ids: range) -> None:
        live = [each for each in ids if self._generations.pop(each, None)]
        self.latencies.ended(live)
        if live and self.ready:
            self._send(Cancel(live))

    def _deliver(self, step: StepOutput) -> None:
        """The hottest loop of the server: it runs once for every token."""
        self.stats = step.stats
        self.latencies.arrived(step.ids)
        self.latencies.ended(step.finished)
        generations = self._generations
        for sequence_id, logprobs in step.prompt_logprobs.items():
            if generation := generations.get(sequence_id):
                generation.prompt_logprobs = logprobs
        for sequence_id, token_id in zip(step.ids, step.token_ids, strict=True):
            if generation := generations.get(sequence_id):
                generation.unread_delta(sequence_id).token_ids.append(token_id)
        for sequence_id, logprob in step.logprobs.items():
            if generation := generations.get(sequence_id):
                delta = generation.unread_delta(sequence_id)
                if delta.logprobs is None:
                    delta.logprobs = []
                delta.logprobs.append(logprob)
        for sequence_id, reason in step.finished.items():
            if generation := generations.pop(sequence_id, None):
                generation.unread_delta(sequence_id).finish_reason = reason


class _Generation:
    def __init__(self, ids: range, cancel: Callable[[range], None]) -> None:
        self.prompt_logprobs: list[Logprob] | None = None
        self._ids = ids
        self._cancel = cancel
        self._open = set(ids)  # Sequences whose last delta has not been read.
        self._begun: set[int] = set()  # Those that have been given the prompt's logprobs.
        self._unread: dict[int, TokenDelta] = {}  # Oldest first.
        self._reader: asyncio.Future[None] | None = None
        self._lost = False

    def unread_delta(self, sequence_id: int) -> TokenDelta:
        """The delta that the sequence's new tokens join."""
        delta = self._unread.get(sequence_id)
        if delta is None:
            delta = self._unread[sequence_id] = TokenDelta(sequence_id - self._ids.start, [])
            if self.prompt_logprobs is not None and sequence_id not in self._begun:
                self._begun.add(sequence_id)
                delta.prompt_logprobs = self.prompt_logprobs
            self._wake()
        return delta

    def lose(self) -> None:
        self._lost = True
        self._wake()

    def cancel(self, sample: int | None = None) -> None:
        ids = self._ids if sample is None else self._ids[sample : sample + 1]
        self._cancel(ids)
        for sequence_id in ids:
            self._open.discard(sequence_id)
            self._unread.pop(sequence_id, None)
        self._wake()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TokenDelta:
        while not self._unread:
            if not self._open:
                raise StopAsyncIteration
            if self._lost:
                raise Unavailable(_ENGINE_LOST)
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        sequence_id = next(iter(self._unread))
        delta = self._unread.pop(sequence_id)
        if delta.finish_reason:
            self._open.remove(sequence_id)
        return delta

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
