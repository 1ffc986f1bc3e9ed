"""From a model's name to its tokenizer, and an engine on this machine."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from despina.cluster.client import EngineClient
from despina.cluster.local import local_engine
from despina.cluster.progress import Stages
from despina.messages import Progress
from despina.models.checkpoint import locate, locate_tokenizer
from despina.settings import EngineSettings
from despina.text.tokenizer import Tokenizer, has_tokenizer


@asynccontextmanager
async def local_llm(
    model: str,
    settings: EngineSettings,
    stages: Stages,
    *,
    tokenizer: str | None = None,
    needs_tokenizer: bool = True,
    meanwhile: Callable[[], object] = lambda: None,
) -> AsyncIterator[tuple[Tokenizer | None, EngineClient]]:
    """Raises `StartupError`. The engine's process ends when the block is left.

    While the engine starts, a thread loads the tokenizer and then calls `meanwhile`.
    """
    folder = await asyncio.to_thread(
        locate, model, with_weights=settings.load_format != "dummy", on_progress=stages.show_bytes
    )

    def load_tokenizer() -> Tokenizer | None:
        source = locate_tokenizer(tokenizer) if tokenizer else folder
        loaded = Tokenizer.load(source) if needs_tokenizer or has_tokenizer(source) else None
        meanwhile()
        return loaded

    stages.show(Progress("Starting the engine"))
    async with AsyncExitStack() as stack:
        try:
            async with asyncio.TaskGroup() as both:  # The first to fail stops the other.
                starting = both.create_task(
                    stack.enter_async_context(local_engine(folder, settings, stages.show))
                )
                loading = both.create_task(asyncio.to_thread(load_tokenizer))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        engine = starting.result()
        yield loading.result(), engine
