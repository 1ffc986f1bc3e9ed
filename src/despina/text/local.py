"""From a model's name to a text generator whose engine runs on this machine."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from despina.cluster.client import EngineClient
from despina.cluster.local import local_engine
from despina.cluster.progress import Stages
from despina.messages import Progress
from despina.models.checkpoint import locate
from despina.settings import EngineSettings
from despina.text.generator import TextGenerator
from despina.text.tokenizer import Tokenizer


@asynccontextmanager
async def local_llm(
    model: str,
    settings: EngineSettings,
    stages: Stages,
    *,
    meanwhile: Callable[[], object] = lambda: None,
) -> AsyncIterator[tuple[TextGenerator, EngineClient]]:
    """Raises `StartupError`. The engine's process ends when the block is left.

    While the engine starts, a thread loads the tokenizer and then calls `meanwhile`.
    """
    folder = await asyncio.to_thread(
        locate, model, with_weights=settings.load_format != "dummy", on_progress=stages.show_bytes
    )

    def load_tokenizer() -> Tokenizer:
        tokenizer = Tokenizer.load(folder)
        meanwhile()
        return tokenizer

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
        yield TextGenerator(loading.result(), engine), engine
