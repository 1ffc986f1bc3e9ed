"""The server's side of the socket to an engine."""

import asyncio
import socket
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from itertools import count, islice
from typing import Self

from msgspec.structs import replace

from despina.cluster.routing.watchdog import Watchdog
from despina.errors import DespinaError, InvalidRequest, StartupError, Unavailable, error_with_code
from despina.protocol.attachments import Attachment
from despina.protocol.control import Aborted, Command, ControlState, Done
from despina.protocol.generation import (
    EngineInfo,
    EngineStats,
    GenerateRequest,
    Generation,
    Logprob,
    Ticket,
    TokenDelta,
)
from despina.protocol.latency import Ending, Latencies
from despina.protocol.messages import (
    Address,
    Cancel,
    Control,
    FromEngine,
    Keep,
    MessageReader,
    Progress,
    Ready,
    Revoke,
    StepOutput,
    Submit,
    ToEngine,
    encode,
)

ENGINE_LOST = "The engine has stopped. Retry the request when the server is ready."
_ABORTED = "The request was aborted, since the engine was paused or put to sleep. Retry it later."

_KEPT_BYTES = 2**31  # Of attachments, in each engine.

_ids = count()  # Unique in the process, so that several clients can share their `Latencies`.


class EngineClient(asyncio.Protocol):
    """Belongs to the event loop that made it."""

    info: EngineInfo

    def __init__(
        self,
        address: Address,
        watchdog_s: float,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> None:
        self.address = address  # Where other engines find this one.
        self.stats = EngineStats()
        self.latencies = Latencies()
        self.ready = False
        self.control = ControlState()
        self._commands = deque[asyncio.Future[Done]]()  # That have had no answer.
        self.cause = ""  # Why the connection ended, if that is known.
        self._on_progress = on_progress
        self._reader = MessageReader[FromEngine](FromEngine)
        self._transport: asyncio.Transport | None = None
        self._started, self._closed = asyncio.Event(), asyncio.Event()
        self._generations: dict[int, _Generation] = {}  # By sequence id, until it ends.
        self._kept: OrderedDict[bytes, int] = OrderedDict()  # Their sizes, least recent first.
        # Requests wait here while the socket is full, by first id. The engine reads between two
        # steps, so if they were written it would work through them all before it saw a cancel.
        self._unsent: OrderedDict[int, GenerateRequest] = OrderedDict()
        self._is_full = False
        self.open_prompt_tokens = self.open_media_bytes = 0  # Counted for each open sequence.
        self.hung = False
        self.watchdog = Watchdog(
            watchdog_s,
            ping=lambda: self._send(Cancel([])),  # An engine reports after any message.
            is_busy=lambda: bool(self._generations or self._commands),
            on_hang=lambda: self.give_up(
                f"It made no progress for {watchdog_s:g} s (--watchdog-seconds)."
            ),
        )

    async def connect(self, engine: socket.socket) -> None:
        """Wait until the engine is ready, or raise `StartupError`."""
        await asyncio.get_running_loop().create_connection(lambda: self, sock=engine)
        if not self.cause:
            await self._started.wait()
        if not self.ready:
            raise StartupError(
                self.cause
                or "The engine's process ended while it was starting. If it printed nothing, the "
                "system probably ran out of memory: try a smaller model or --kv-cache-tokens."
            )

    @property
    def open_sequences(self) -> int:
        return len(self._generations)

    @property
    def adapters_in_use(self) -> set[tuple[str, bool]]:
        return {(x.adapter, any(x.lengths)) for x in set(self._generations.values()) if x.adapter}

    def generate(self, request: GenerateRequest, since: float | None = None) -> Generation:
        """The request has been validated. It is counted and timed from `since`, if at all."""
        if not self.ready:
            raise Unavailable(ENGINE_LOST)
        if refusal := self.control.refusal:
            raise Unavailable(refusal)
        first, *_ = islice(_ids, request.num_samples)
        ids = range(first, first + request.num_samples)
        generation = _Generation(ids, len(request.prompt), self._cancel)
        if since is not None:
            self.latencies.submitted(ids, since)
            generation.count = partial(self.latencies.count, since, generation.prompt_len)
        if request.adapter:
            generation.adapter = request.adapter.name
        if request.context_only:
            generation.end_lease = partial(self._end_lease, first, request.lease_s)
        self._generations.update(dict.fromkeys(ids, generation))
        self.open_prompt_tokens += len(request.prompt) * len(ids)
        generation.media_bytes = sum(each.media.num_bytes for each in request.media) // len(ids)
        self.open_media_bytes += generation.media_bytes * len(ids)
        self._unsent[first] = request
        self._submit_unsent()
        self.watchdog.wake()
        return generation

    async def command(self, command: Command) -> None:
        """Once it is sent it is carried out, even if this is cancelled. Raises `DespinaError`."""
        if not self.ready:
            raise Unavailable(ENGINE_LOST)
        self._commands.append(answer := asyncio.get_running_loop().create_future())
        self._send(Control(command))
        self.watchdog.wake()
        if (done := await asyncio.shield(answer)).error:
            raise error_with_code(done.code, done.error)

    def close(self, cause: str = "") -> None:
        self.ready, self.cause = False, self.cause or cause
        if self._transport:
            self._transport.abort()

    def give_up(self, cause: str) -> None:
        self.hung = True
        self.close(cause)

    async def wait_closed(self) -> None:
        """Return once the connection has ended, by `close` or by the engine's death."""
        await self._closed.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self.watchdog.heard = True
        for message in self._reader.feed(data):
            if isinstance(message, StepOutput):
                self._deliver(message)
            elif isinstance(message, Progress):
                self._on_progress(message)
            elif isinstance(message, Ready):
                self.info, self.ready = message.info, True
                self._started.set()
            elif isinstance(message, ControlState):
                self.control = message
            elif isinstance(message, Done):
                self._commands.popleft().set_result(message)
            elif isinstance(message, Aborted):
                self._fail_all(_ABORTED)
            else:
                self.close(message.message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.ready = False
        self.watchdog.stop()
        self._fail_all(ENGINE_LOST)
        while self._commands:
            self._commands.popleft().set_result(Done(ENGINE_LOST, Unavailable.code))
        self._started.set()
        self._closed.set()

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        asyncio.get_running_loop().call_soon(self._submit_unsent)

    def _fail_all(self, cause: str) -> None:
        for generation in set(self._generations.values()):
            generation.fail(Unavailable(cause))

    def _submit_unsent(self) -> None:
        while self._unsent and not self._is_full:
            first, request = self._unsent.popitem(last=False)
            for name in ("adapter", "tokenizer_spec"):
                if attachment := getattr(request, name):
                    self._have_kept(attachment)
                    request = replace(request, **{name: type(attachment)(attachment.digest)})
            self._send(Submit(first, request))
            ids = range(first, first + request.num_samples)
            if cancelled := [each for each in ids if each not in self._generations]:
                self._send(Cancel(cancelled))

    def _send(self, message: ToEngine) -> None:
        if self.ready and self._transport and not self._transport.is_closing():
            self._transport.write(encode(message))

    def _forget(self, sequence_id: int) -> "_Generation | None":
        if generation := self._generations.pop(sequence_id, None):
            self.open_prompt_tokens -= generation.prompt_len
            self.open_media_bytes -= generation.media_bytes
        return generation

    def _have_kept(self, attachment: Attachment) -> None:
        kept = self._kept
        if attachment.digest not in kept:
            kept[attachment.digest], dropped = attachment.num_bytes, []
            while len(kept) > 2 and sum(kept.values()) > _KEPT_BYTES:  # A request may have two.
                dropped.append(kept.popitem(last=False)[0])
            self._send(Keep(attachment, dropped))
        kept.move_to_end(attachment.digest)

    def _end_lease(self, first_id: int, lease_s: float, ticket_was_read: bool) -> None:
        delay_s = lease_s if ticket_was_read else 0
        asyncio.get_running_loop().call_later(delay_s, self._send, Revoke(first_id))

    def _cancel(self, ids: range) -> None:
        live = [each for each in ids if self._forget(each)]
        self.latencies.ended(live)
        if (unsent := self._unsent.get(ids.start)) and unsent.num_samples == len(ids):
            del self._unsent[ids.start]
        elif live:
            self._send(Cancel(live))

    def _deliver(self, step: StepOutput) -> None:
        """The hottest loop of the server: it runs once for every token."""
        self.stats = step.stats
        self.latencies.arrived(step.ids)
        self.latencies.ended(step.finished)
        generations = self._generations
        for sequence_id, cause in step.failed.items():
            if generation := generations.get(sequence_id):
                generation.fail(InvalidRequest(cause))
        for sequence_id, num_tokens in step.cached_tokens.items():
            if generation := generations.get(sequence_id):
                generation.cached_tokens = num_tokens
        for sequence_id, logprobs in step.prompt_logprobs.items():
            if generation := generations.get(sequence_id):
                generation.prompt_logprobs = logprobs
        for sequence_id, token_id in zip(step.ids, step.token_ids, strict=True):
            if generation := generations.get(sequence_id):
                delta = generation.unread.get(sequence_id) or generation.unread_delta(sequence_id)
                delta.token_ids.append(token_id)
        for sequence_id, logprobs in step.logprobs.items():
            if generation := generations.get(sequence_id):
                delta = generation.unread_delta(sequence_id)
                if delta.logprobs is None:
                    delta.logprobs = []
                delta.logprobs += logprobs
        for sequence_id, vector in step.pooled.items():
            if generation := generations.get(sequence_id):
                generation.unread_delta(sequence_id).pooled = vector
        for sequence_id, measures in step.measures.items():
            if generation := generations.get(sequence_id):
                generation.unread_delta(sequence_id).measures = measures
        for sequence_id, ticket in step.tickets.items():
            if generation := generations.get(sequence_id):
                addressed = Ticket(*self.address, ticket.lease, ticket.seed)
                generation.unread_delta(sequence_id).ticket = addressed
        for sequence_id, reason in step.finished.items():
            if generation := self._forget(sequence_id):
                generation.unread_delta(sequence_id).finish_reason = reason


class _Generation:
    def __init__(self, ids: range, prompt_len: int, cancel: Callable[[range], None]) -> None:
        self.prompt_len, self.cached_tokens, self.media_bytes = prompt_len, 0, 0
        self.adapter = ""
        self.lengths = [0] * len(ids)  # The tokens that have been read, by sample.
        self.count: Callable[[int, Ending], None] | None = None
        self.end_lease: Callable[[bool], None] | None = None
        self.prompt_logprobs: list[Logprob] | None = None
        self._ids = ids
        self._cancel = cancel
        self._open = set(ids)  # Sequences whose last delta has not been read.
        self._begun: set[int] = set()  # Those that have been given the prompt's logprobs.
        self.unread: dict[int, TokenDelta] = {}  # Oldest first.
        self._reader: asyncio.Future[None] | None = None
        self._error: DespinaError | None = None
        self._ticket_was_read = False

    def unread_delta(self, sequence_id: int) -> TokenDelta:
        """The delta that the sequence's new tokens join."""
        delta = self.unread.get(sequence_id)
        if delta is None:
            delta = self.unread[sequence_id] = TokenDelta(sequence_id - self._ids.start, [])
            delta.cached_tokens = self.cached_tokens
            if self.prompt_logprobs is not None and sequence_id not in self._begun:
                self._begun.add(sequence_id)
                delta.prompt_logprobs = self.prompt_logprobs
            self._wake()
        return delta

    def fail(self, error: DespinaError) -> None:
        self._error = error
        self._cancel(self._ids)
        self._wake()

    def cancel(self, sample: int | None = None) -> None:
        ids = self._ids if sample is None else self._ids[sample : sample + 1]
        self._cancel(ids)
        for sequence_id in ids:
            if sequence_id in self._open and self.count and not self._error:
                # A single sample is dropped when its text has reached a stop string.
                ending: Ending = "abort" if sample is None else "stop"
                self.count(self.lengths[sequence_id - self._ids.start], ending)
            self._open.discard(sequence_id)
            self.unread.pop(sequence_id, None)
        if self.end_lease and sample is None:
            self.end_lease(self._ticket_was_read)
            self.end_lease = None
        self._wake()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TokenDelta:
        while not self.unread:
            if not self._open:
                raise StopAsyncIteration
            if self._error:
                raise self._error
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        sequence_id = next(iter(self.unread))
        delta = self.unread.pop(sequence_id)
        self.lengths[delta.sample] += len(delta.token_ids)
        if reason := delta.finish_reason:
            self._open.remove(sequence_id)
            if self.count:
                self.count(self.lengths[delta.sample], "length" if reason == "length" else "stop")
            self._ticket_was_read |= delta.ticket is not None
        return delta

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
