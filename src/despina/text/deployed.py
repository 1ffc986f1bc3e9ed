"""Starting a plan's workers and loading their tokenizer, side by side."""

import asyncio
import logging
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from despina.cluster.config.plan import Plan
from despina.cluster.deployment import Deployment
from despina.cluster.routing.pool import WorkerPool
from despina.errors import StartupError
from despina.protocol.media import SpeechInfo
from despina.text.adapters import read_adapter
from despina.text.defaults import Defaults
from despina.text.generator import TextGenerator
from despina.text.tokenizer import Tokenizer, has_tokenizer

if TYPE_CHECKING:
    from despina.text.media.images import ImageReader
    from despina.text.speech.transcriber import Transcriber

logger = logging.getLogger(__name__)


async def start_with_tokenizer(
    deployment: Deployment,
    *,
    optional: bool = False,
    meanwhile: Callable[[], object] = lambda: None,
) -> Tokenizer | None:
    """Raises `StartupError`. The thread that loads the tokenizer then calls `meanwhile`."""

    def load() -> Tokenizer | None:
        absent = optional and not has_tokenizer(deployment.tokenizer)
        loaded = (
            None
            if absent
            else Tokenizer.load(deployment.tokenizer, deployment.settings, deployment.checkpoint)
        )
        meanwhile()
        return loaded

    await deployment.prepare()
    if not deployment.leads:  # The tokenizer comes from a worker.
        await deployment.start()
        return await asyncio.to_thread(load)
    try:
        async with asyncio.TaskGroup() as both:  # The first to fail stops the other.
            both.create_task(deployment.start())
            loading = both.create_task(asyncio.to_thread(load))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return loading.result()


async def text_generator(tokenizer: Tokenizer, pool: WorkerPool, checkpoint: Path) -> TextGenerator:
    """With the adapters and defaults that the workers' settings name. Raises `StartupError`."""
    defaults = Defaults.read(checkpoint, pool.plan.workers[0].settings)
    llm = TextGenerator(tokenizer, pool, defaults)
    llm.checkpoint_names = _checkpoint_names(pool.plan)
    if pool.info.speech:
        llm.speech = await asyncio.to_thread(_transcriber, llm, pool.info.speech)
    elif pool.info.encoder:
        llm.images = await asyncio.to_thread(_image_reader, checkpoint, llm, pool)
    paths = {name: x for each in pool.plan.workers for name, x in each.settings.adapters.items()}
    for name, path in paths.items():
        llm.adapters[name] = await read_adapter(name, path, pool.info)
    return llm


def _image_reader(checkpoint: Path, llm: TextGenerator, pool: WorkerPool) -> "ImageReader | None":
    from despina.text.media.images import ImageReader

    settings = pool.plan.workers[0].settings
    try:
        return ImageReader(checkpoint, llm.tokenizer, pool.info, settings)
    except Exception as error:  # Each processor checks its settings in its own way.
        if settings.mm_processor_kwargs:
            raise StartupError(f"--mm-processor-kwargs cannot be used: {error}") from None
        logger.warning("The model takes no images, since its processor fails: %r", error)
        return None


def _transcriber(llm: TextGenerator, info: SpeechInfo) -> "Transcriber":
    if not find_spec("av"):
        raise StartupError("A speech model needs PyAV. Run pip install 'despina[audio]'.")
    from despina.text.speech.transcriber import Transcriber

    return Transcriber(llm.tokenizer, llm.tokens, info)


def _checkpoint_names(plan: Plan) -> set[str]:
    given = {each.model.rstrip("/") for each in plan.workers if each.model}
    return given | {str(Path(each).expanduser().absolute()) for each in given}
