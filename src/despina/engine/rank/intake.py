"""From one client's messages to the engine."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from msgspec.structs import replace

from despina.engine.engine import Engine
from despina.engine.schedule.grammar import Compiler, GrammarError, GrammarMatcher
from despina.protocol.attachments import Attachment
from despina.protocol.generation import GenerateRequest
from despina.protocol.messages import Cancel, ForIntake, Keep, Revoke, StepOutput, Submit


class Intake:
    """`defer` runs a function on the engine's thread, and `tell` sends to the client."""

    def __init__(
        self,
        engine: Engine,
        client: int,
        compiler: Compiler,
        defer: Callable[[Callable[[], object]], None],
        tell: Callable[[StepOutput], None],
    ) -> None:
        self._engine, self._client, self._compiler = engine, client, compiler
        self._defer, self._tell = defer, tell
        self._kept: dict[bytes, Attachment] = {}
        self._compiling: set[int] = set()  # Sequences that wait for their grammar.
        self._held: list[ForIntake] | None = None

    def hold(self, holds: bool) -> None:
        """While it holds, new requests stay here."""
        held, self._held = self._held or [], [] if holds else None
        for message in held:
            self.take(message)

    def take(self, message: ForIntake) -> None:
        if self._held is not None:
            self._held.append(message)
            if not isinstance(message, Cancel | Revoke):  # These may be for either kind of request.
                return
        if isinstance(message, Submit):
            self._submit(message.first_id, message.request)
        elif isinstance(message, Cancel):
            self._compiling.difference_update(message.ids)
            self._engine.cancel(self._client, message.ids)
        elif isinstance(message, Keep):
            self._kept[message.attachment.digest] = message.attachment
            for digest in message.instead_of:
                del self._kept[digest]
        else:
            self._engine.scheduler.cache.leases.revoke(self._client, message.first_id)

    def close(self) -> None:
        self._compiling.clear()
        self._engine.cancel(self._client)
        self._engine.scheduler.cache.leases.revoke(self._client)

    def _submit(self, first_id: int, request: GenerateRequest) -> None:
        for name in ("adapter", "tokenizer_spec"):
            if stub := getattr(request, name):
                request = replace(request, **{name: self._kept[stub.digest]})
        if request.grammar is None:
            return self._engine.submit(self._client, first_id, request)
        assert request.tokenizer_spec
        self._compiling.update(range(first_id, first_id + request.num_samples))
        self._compiler.submit(request.grammar, request.tokenizer_spec).add_done_callback(
            lambda matcher: self._defer(partial(self._start, first_id, request, matcher))
        )

    def _start(
        self, first_id: int, request: GenerateRequest, matcher: Future[GrammarMatcher]
    ) -> None:
        ids = set(range(first_id, first_id + request.num_samples))
        if not (wanted := ids & self._compiling):
            return
        self._compiling -= ids
        try:
            self._engine.submit(self._client, first_id, request, matcher.result())
        except GrammarError as fault:
            stats = self._engine.scheduler.stats
            self._tell(StepOutput(stats, failed=dict.fromkeys(wanted, str(fault))))
        self._engine.cancel(self._client, list(ids - wanted))
