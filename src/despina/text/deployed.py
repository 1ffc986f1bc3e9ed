"""Starting a plan's workers and loading their tokenizer, side by side."""

import asyncio
from collections.abc import Callable

from despina.cluster.deployment import Deployment
from despina.text.tokenizer import Tokenizer, has_tokenizer


async def start_with_tokenizer(
    deployment: Deployment,
    *,
    optional: bool = False,
    meanwhile: Callable[[], object] = lambda: None,
) -> Tokenizer | None:
    """Raises `StartupError`. The thread that loads the tokenizer then calls `meanwhile`."""

    def load() -> Tokenizer | None:
        absent = optional and not has_tokenizer(deployment.tokenizer)
        loaded = None if absent else Tokenizer.load(deployment.tokenizer)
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
