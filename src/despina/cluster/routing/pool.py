"""A plan's workers as one token generator, with routing, disaggregation and retries."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Self

from msgspec.structs import astuple, replace

from despina.cluster.config.plan import Plan, Role
from despina.cluster.routing.client import ENGINE_LOST
from despina.cluster.routing.routers import ROUTERS
from despina.cluster.routing.worker import Worker
from despina.errors import InvalidRequest, Overloaded, Unavailable
from despina.protocol.control import CheckWeights, Command, LoadWeights
from despina.protocol.generation import (
    EngineInfo,
    EngineStats,
    GenerateRequest,
    Generation,
    Logprob,
    TokenDelta,
    WorkerState,
)
from despina.protocol.latency import Latencies
from despina.protocol.validation import validate

MAX_OPEN_PROMPT_TOKENS = 2**25
MAX_OPEN_MEDIA_BYTES = 2**32


class WorkerPool:
    """Made only after every worker has been ready once."""

    def __init__(self, plan: Plan, workers: Sequence[Worker], latencies: Latencies) -> None:
        self.plan, self.latencies, self._workers = plan, latencies, workers
        self._routers = {role: ROUTERS[kind]() for role, kind in plan.routers.items()}
        self._by_role: Mapping[Role, list[Worker]] = {
            role: [
                w for w, planned in zip(workers, plan.workers, strict=True) if role in planned.roles
            ]
            for role in plan.routers
        }
        self._infos: list[EngineInfo] = []
        self._commanding = asyncio.Lock()
        self.weights_version: object | None = object()  # None while the workers may differ.

    @property
    def info(self) -> EngineInfo:
        """A worker that has restarted may have found less memory."""
        if (infos := [each.client.info for each in self._workers]) != self._infos:
            self._infos, self._info = infos, _combined(infos)
        return self._info

    @property
    def ready(self) -> bool:
        return all(any(each.ready for each in side) for side in self._by_role.values())

    @property
    def workers(self) -> list[WorkerState]:
        return [each.state for each in self._workers]

    @property
    def stats(self) -> EngineStats:
        columns = zip(*(astuple(each.stats) for each in self.workers), strict=True)
        return EngineStats(*map(sum, columns))

    @property
    def adapters_in_use(self) -> set[tuple[str, bool]]:
        return {use for each in self._workers if each.ready for use in each.client.adapters_in_use}

    @property
    def is_paused(self) -> bool:
        return any(each.client.control.paused for each in self._workers)

    async def command(self, command: Command) -> None:
        async with self._commanding:
            if down := [each.name for each in self._workers if not each.ready]:
                raise Unavailable(f"{down[0]} is down. Try again when it is ready.")
            if not isinstance(command, LoadWeights):
                return await self._on_all(command)
            await self._on_all(CheckWeights(command.folder))  # No worker begins unless all can.
            self.weights_version = None
            try:
                await self._on_all(command)
            finally:
                self.weights_version = object()

    async def _on_all(self, command: Command) -> None:
        commands = (each.client.command(command) for each in self._workers)
        for failure in await asyncio.gather(*commands, return_exceptions=True):
            if failure:
                raise failure

    def generate(self, request: GenerateRequest) -> Generation:
        validate(request, self.info)
        self._check_capacity(request)
        if len(self._workers) == 1 and not self.plan.first_token_timeout_s:
            return self._workers[0].generate(request, time.monotonic())
        return _RoutedGeneration(self, request)

    def _check_capacity(self, request: GenerateRequest) -> None:
        clients = [each.client for each in self._workers]
        queue_size = self._workers[0].plan.settings.max_queue_size
        most = self._info.max_batch_size + queue_size
        if request.num_samples > most:
            raise InvalidRequest(f"is over {most}, which fills the queue.", param="num_samples")
        if sum(each.open_sequences for each in clients) + request.num_samples > most:
            raise Overloaded(
                f"Maximum queue size of {queue_size} has been reached. Try again later, or with "
                "fewer sequences."
            )
        if sum(each.open_prompt_tokens for each in clients) > MAX_OPEN_PROMPT_TOKENS:
            raise Overloaded(
                f"Prompts of over {MAX_OPEN_PROMPT_TOKENS} tokens are waiting. Try again later."
            )
        if request.media and sum(each.open_media_bytes for each in clients) > MAX_OPEN_MEDIA_BYTES:
            raise Overloaded(
                f"Over {MAX_OPEN_MEDIA_BYTES} bytes of media are open. Try again later."
            )

    def route(self, request: GenerateRequest, tried: Collection[Worker]) -> tuple[Worker, bool]:
        """The first worker for a request, and whether that worker only prefills it."""
        prefill = None if request.ticket else self.choose("context", request, tried)
        if prefill and (request.context_only or request.sampling.max_tokens == 1):
            return self.record("context", prefill, request), False
        if not (decode := self.choose("generation", request, tried)):
            raise Unavailable(ENGINE_LOST)
        if prefill and decode not in self._by_role["context"]:
            cached = self._routers["generation"].cached_tokens(decode, request)
            limit = self.plan.max_local_prefill
            if not limit or len(request.prompt) - cached > limit:
                return self.record("context", prefill, request), True
        return self.record("generation", decode, request), False

    def choose(
        self, role: Role, request: GenerateRequest, tried: Collection[Worker]
    ) -> Worker | None:
        fit = [each for each in self._by_role.get(role, ()) if each.ready and each not in tried]
        fit = [each for each in fit if not each.client.control.refusal] or fit
        return self._routers[role].choose(fit, request) if fit else None

    def record(self, role: Role, worker: Worker, request: GenerateRequest) -> Worker:
        self._routers[role].record(worker, request)
        return worker


class _RoutedGeneration:
    """Routes a request until its first token: prefill, KV hand-off and retries."""

    def __init__(self, pool: WorkerPool, request: GenerateRequest) -> None:
        self._pool, self._request, self._since = pool, request, time.monotonic()
        self._tried: list[Worker] = []
        self._context: Generation | None = None  # Holds the lease until it is cancelled.
        self._answer: Generation | None = None
        self._begun = False
        self._cancelled: set[int | None] = set()
        self._prompt_logprobs: list[Logprob] | None = None  # From the context worker.
        self._sent_logprobs: set[int] = set()
        self._cached_tokens = 0  # In the context worker.
        self._dispatch()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TokenDelta:
        if self._begun and self._answer:
            delta = await self._answer.__anext__()
        else:
            delta = await self._first_in_time()
        if self._prompt_logprobs is not None and delta.sample not in self._sent_logprobs:
            self._sent_logprobs.add(delta.sample)
            delta.prompt_logprobs = self._prompt_logprobs
        delta.cached_tokens = delta.cached_tokens or self._cached_tokens
        return delta

    def cancel(self, sample: int | None = None) -> None:
        self._cancelled.add(sample)
        if self._answer:
            self._answer.cancel(sample)
        if sample is None:
            self._end_lease()

    async def _first_in_time(self) -> TokenDelta:
        limit_s = self._pool.plan.first_token_timeout_s
        try:
            async with asyncio.timeout(limit_s):
                return await self._first()
        except TimeoutError:
            self.cancel()
            raise Unavailable(
                f"No token came within the --request_timeout of {limit_s:g} s. Try again later."
            ) from None

    async def _first(self) -> TokenDelta:
        while None not in self._cancelled:
            try:
                if not self._answer:
                    await self._hand_off()
                assert self._answer
                delta = await self._answer.__anext__()
            except Unavailable:
                self._end_lease()
                self._tried.append(self._worker)
                if len(self._tried) > self._pool.plan.max_retries:
                    raise
                self._dispatch()
            else:
                self._begun = True
                self._end_lease()
                return delta
        raise StopAsyncIteration

    def _dispatch(self) -> None:
        request, self._answer, self._prompt_logprobs = self._request, None, None
        self._worker, hands_off = self._pool.route(request, self._tried)
        if hands_off:
            self._weights_version = self._pool.weights_version
            sampling = replace(request.sampling, logprobs=None)
            context_request = GenerateRequest(
                request.prompt,
                sampling,
                context_only=True,
                adapter=request.adapter,
                embeddings=request.embeddings,
                media=request.media,
                priority=request.priority,
                cache_salt=request.cache_salt,
            )
            self._context = self._worker.generate(context_request)
        else:
            self._submit(request)

    async def _hand_off(self) -> None:
        assert self._context
        first, request = await self._context.__anext__(), self._request
        if None in self._cancelled:
            raise StopAsyncIteration
        if not (decode := self._pool.choose("generation", request, self._tried)):
            raise Unavailable(ENGINE_LOST)
        self._worker = self._pool.record("generation", decode, request)
        if not self._weights_version or self._weights_version is not self._pool.weights_version:
            return self._submit(request)  # The prompt may have been read with other weights.
        self._prompt_logprobs, self._cached_tokens = first.prompt_logprobs, first.cached_tokens
        sampling = replace(request.sampling, prompt_logprobs=None)
        self._submit(replace(request, sampling=sampling, ticket=first.ticket))

    def _submit(self, request: GenerateRequest) -> None:
        self._answer = self._worker.generate(request, self._since)
        for sample in self._cancelled:
            self._answer.cancel(sample)

    def _end_lease(self) -> None:
        if self._context:
            self._context.cancel()
        self._context = None


def _combined(infos: Sequence[EngineInfo]) -> EngineInfo:
    devices, first = Counter(each.device for each in infos), infos[0]
    named = [name if n == 1 else f"{n} workers of {name}" for name, n in devices.items()]
    return replace(
        first,
        device=" and ".join(named),
        vocab_size=min(each.vocab_size for each in infos),
        max_seq_len=min(each.max_seq_len for each in infos),
        max_batch_size=sum(each.max_batch_size for each in infos),
        max_lora_rank=min(each.max_lora_rank for each in infos),
        num_blocks=sum(each.num_blocks for each in infos),
        warnings=[*dict.fromkeys(warning for each in infos for warning in each.warnings)],
    )
