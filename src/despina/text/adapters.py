"""The named adapters of a language model, which may change while it serves."""

import asyncio

from msgspec.structs import replace

from despina.errors import InvalidRequest, NotFound, StartupError
from despina.models.lora.reading import read_peft
from despina.models.weights.checkpoint import locate_adapter
from despina.protocol.attachments import Adapter
from despina.protocol.generation import EngineInfo
from despina.system.spelling import quoted
from despina.text.generator import TextGenerator

MAX_NAME_CHARS = 256


async def read_adapter(name: str, path: str, info: EngineInfo) -> Adapter:
    """Raises `StartupError`."""
    folder = await asyncio.to_thread(locate_adapter, path)
    adapter = await asyncio.to_thread(read_peft, folder, info)
    if adapter.rank > info.max_lora_rank:
        raise StartupError(
            f"The adapter {name} has rank {adapter.rank}, but there is room for "
            f"{info.max_lora_rank}. On a GPU, a lower --kv-cache-tokens leaves more."
        )
    return replace(adapter, name=name)


async def load_adapter(llm: TextGenerator, name: str, path: str, *, replaces: bool) -> None:
    """Requests that have begun keep the adapter that they began with."""
    if not (0 < len(name) <= MAX_NAME_CHARS and name.isprintable() and path):
        raise InvalidRequest(
            f"An adapter needs a path, and a name of 1 to {MAX_NAME_CHARS} printable characters."
        )
    try:
        adapter = await read_adapter(name, path, llm.tokens.info)
    except (StartupError, OSError, ValueError, RuntimeError) as error:  # Or a path is malformed.
        raise InvalidRequest(str(error)) from None
    if name in llm.adapters and not replaces:
        raise InvalidRequest(
            f"The adapter {quoted(name)} is loaded already. Unload it, or set load_inplace."
        )
    llm.adapters[name] = adapter


def unload_adapter(llm: TextGenerator, name: str) -> None:
    if not llm.adapters.pop(name, None):
        raise NotFound(f"There is no adapter named {quoted(name)}.")
    llm.has_had_adapters = True
