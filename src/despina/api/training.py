"""vLLM's routes for trainers. Each group is there only if its flag is given."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal

import msgspec
from aiohttp import web

from despina.api.bodies import json_object, json_reply, read_body
from despina.api.http_server import Api
from despina.api.llms.models import Models
from despina.api.openai.errors import error_reply
from despina.api.settings import ApiSettings
from despina.errors import InvalidRequest
from despina.protocol.control import (
    LoadWeights,
    Pause,
    ResetPrefixCache,
    Resume,
    Sleep,
    WakeUp,
    read_fields,
)
from despina.protocol.generation import TokenGenerator
from despina.system.spelling import quoted
from despina.text.adapters import load_adapter, unload_adapter


class _ReloadOptions(msgspec.Struct, forbid_unknown_fields=True):
    weights_path: str | None = None
    is_checkpoint_format: bool = True


class _Rpc(msgspec.Struct):
    method: Literal["reload_weights"]
    args: tuple[()] = ()
    kwargs: _ReloadOptions = msgspec.field(default_factory=_ReloadOptions)


class _LoadAdapter(msgspec.Struct):
    lora_name: str
    lora_path: str
    load_inplace: bool = False


class _UnloadAdapter(msgspec.Struct):
    lora_name: str


def api(models: Models, settings: ApiSettings) -> Api:
    def of_engine(handle: Callable[[TokenGenerator, web.Request], Awaitable[Any]]) -> Any:
        async def answer(request: web.Request) -> web.Response:
            engine = models.choose(request.query.get("model")).llm.tokens
            return json_reply(await handle(engine, request))

        return answer

    routes = []
    if settings.trainer_routes:
        routes += [
            web.post("/pause", of_engine(_pause)),
            web.post("/resume", of_engine(_resume)),
            web.get("/is_paused", of_engine(partial(_tell_if_paused, "is_paused"))),
            web.post("/sleep", of_engine(_sleep)),
            web.post("/wake_up", of_engine(_wake_up)),
            web.get("/is_sleeping", of_engine(partial(_tell_if_paused, "is_sleeping"))),
            web.post("/reset_prefix_cache", of_engine(_reset_prefix_cache)),
            web.post("/collective_rpc", of_engine(_reload_weights)),
        ]
    if settings.adapter_routes:
        routes += [
            web.post("/v1/load_lora_adapter", partial(_load_adapter, models)),
            web.post("/v1/unload_lora_adapter", partial(_unload_adapter, models)),
        ]
    return Api(routes, error_reply)


async def _pause(engine: TokenGenerator, request: web.Request) -> Any:
    await engine.command(read_fields(dict(request.query), Pause))
    return {"status": "paused"}


async def _resume(engine: TokenGenerator, _: web.Request) -> Any:
    await engine.command(Resume())
    return {"status": "resumed"}


async def _tell_if_paused(key: str, engine: TokenGenerator, _: web.Request) -> Any:
    """As in vLLM, a pause is sleep at level 0, and any sleep is a pause."""
    return {key: engine.is_paused}


async def _sleep(engine: TokenGenerator, request: web.Request) -> Any:
    await engine.command(sleep := read_fields(dict(request.query), Sleep))
    return {"status": "sleeping", "level": sleep.level}


async def _wake_up(engine: TokenGenerator, request: web.Request) -> Any:
    tags = request.query.getall("tags", None)
    await engine.command(read_fields({"tags": tags} if tags else {}, WakeUp))
    return {"status": "sleeping" if engine.is_paused else "awake", "tags": tags}


async def _reset_prefix_cache(engine: TokenGenerator, request: web.Request) -> Any:
    await engine.command(read_fields(dict(request.query), ResetPrefixCache))
    return {"success": True}


async def _reload_weights(engine: TokenGenerator, request: web.Request) -> Any:
    body = json_object(await read_body(request))
    if body.get("method") != "reload_weights":
        raise InvalidRequest("must be reload_weights: despina has no other.", param="method")
    options = read_fields(body, _Rpc).kwargs
    if not options.is_checkpoint_format:
        raise InvalidRequest("must be true.", param="is_checkpoint_format")
    if options.weights_path == "":
        raise InvalidRequest("is empty. Give a folder, or leave it out.", param="weights_path")
    await engine.command(LoadWeights(options.weights_path))
    return {"results": [None] * engine.workers[0].ranks}


async def _load_adapter(models: Models, request: web.Request) -> web.Response:
    body = read_fields(json_object(await read_body(request)), _LoadAdapter)
    llm, name = models.choose(request.query.get("model")).llm, body.lora_name
    if name in llm.checkpoint_names or (name in models.by_name and name not in llm.adapters):
        raise InvalidRequest(f"{quoted(name)} names a model. Choose another.", param="lora_name")
    await load_adapter(llm, name, body.lora_path, replaces=body.load_inplace)
    return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")


async def _unload_adapter(models: Models, request: web.Request) -> web.Response:
    name = read_fields(json_object(await read_body(request)), _UnloadAdapter).lora_name
    unload_adapter(models.choose(name).llm, name)
    return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")
