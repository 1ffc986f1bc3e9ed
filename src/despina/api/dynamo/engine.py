"""A running LLM, as the engine that Dynamo's `Worker` drives."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, NoReturn

from dynamo.common.backend import EngineConfig, LLMEngine, LlmRegistration
from dynamo.common.backend.health_check import build_health_check_payload
from dynamo.common.backend.publisher import ComponentSnapshot, ZmqSource
from dynamo.common.utils.token_ids import token_ids_to_list
from dynamo.llm.exceptions import EngineShutdown, HttpError, InvalidArgument

from despina.api.dynamo import requests
from despina.api.dynamo.replies import Chunks
from despina.api.errors import client_message
from despina.errors import InvalidRequest, Overloaded, Unavailable
from despina.repository.registry import Repository
from despina.text import completion
from despina.text.batch import Batch
from despina.text.generator import TextDelta

_LOAD_EVERY_S = 0.1


class Engine(LLMEngine):  # type: ignore[misc]
    """`kv_events` is the ZeroMQ endpoint at which the LLM's engine publishes them."""

    def __init__(
        self, repository: Repository, *, prefills: bool, kv_events: str, drain_s: float
    ) -> None:
        self._repository, self._prefills = repository, prefills
        self._kv_events, self._drain_s = kv_events, drain_s
        ((self._name, self._llm),) = repository.llms.items()
        self._batches: dict[str, Batch[TextDelta]] = {}  # By the id of Dynamo's context.
        self._has_load = asyncio.Event()
        self._load_publisher: Any = None

    @classmethod
    async def from_args(cls, argv: list[str] | None = None) -> NoReturn:
        raise TypeError("`despina dynamo` starts the LLM, and then makes this from it.")

    async def start(self, worker_id: int) -> EngineConfig:
        info = self._llm.tokens.info
        return EngineConfig(
            model=self._name,
            served_model_name=self._name,
            model_aliases=[*self._repository.aliases],
            llm=LlmRegistration(
                context_length=info.max_seq_len,
                kv_cache_block_size=info.block_size,
                total_kv_blocks=info.kv_cache_tokens // info.block_size,
                max_num_seqs=info.max_batch_size,
                max_num_batched_tokens=info.max_num_tokens,
            ),
        )

    async def generate(self, request: requests.Request, context: Any) -> AsyncIterator[Any]:
        llm, prompt = self._llm, token_ids_to_list(request["token_ids"])
        try:
            if self._prefills:
                asked = requests.for_prefill(request)
            else:
                asked = requests.for_decode(request, llm.tokenizer)
            (started,), batch = await completion.start(llm, [prompt], *asked)
            with batch:
                if context.is_stopped():  # While its grammar was compiled.
                    return
                self._batches[context.id()] = batch
                self._has_load.set()
                chunks = Chunks(started, llm.tokenizer.vocabulary)
                async for _, delta in batch:
                    yield chunks.of(delta)
        except InvalidRequest as error:
            raise InvalidArgument(client_message(error)) from None
        except Overloaded as error:
            raise HttpError(503, str(error)) from None
        except Unavailable as error:  # The front end may move such a request to another worker.
            raise EngineShutdown(str(error)) from None
        finally:
            self._batches.pop(context.id(), None)

    async def abort(self, context: Any) -> None:
        if batch := self._batches.get(context.id()):
            batch.cancel()

    async def health_check_payload(self) -> Any:
        return build_health_check_payload(bos_token_id=0)

    async def is_quiescent(self) -> bool:
        """A lease holds its blocks until the decode worker has fetched them."""
        return not (self._batches or self._llm.tokens.stats.used_blocks)

    async def cleanup(self) -> None:
        await self._repository.drain(self._drain_s)

    async def kv_event_sources(self) -> list[ZmqSource]:
        return [ZmqSource(self._kv_events)]

    def component_metrics_dp_ranks(self) -> list[int]:
        return [0]

    def attach_snapshot_publisher(self, publisher: Any) -> None:
        self._load_publisher = publisher

    async def publish_load(self) -> NoReturn:
        """It sleeps while the engine holds no request and no lease."""
        while True:
            await self._has_load.wait()
            await asyncio.sleep(_LOAD_EVERY_S)
            if await self.is_quiescent():
                self._has_load.clear()
            if self._load_publisher:
                self._load_publisher.publish(0, self._snapshot())

    def _snapshot(self) -> ComponentSnapshot:
        info, stats = self._llm.tokens.info, self._llm.tokens.stats
        total, usage = info.kv_cache_tokens // info.block_size, stats.used_blocks / info.num_blocks
        hit_rate = stats.cached_tokens / stats.admitted_tokens if stats.admitted_tokens else None
        return ComponentSnapshot(
            kv_used_blocks=round(usage * total),
            kv_total_blocks=total,
            gpu_cache_usage=usage,
            kv_cache_hit_rate=hit_rate,
            dp_rank=0,
        )
