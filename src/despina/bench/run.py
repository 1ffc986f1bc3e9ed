"""One run, from a URL to a report."""

import asyncio
import signal
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from despina.bench.load import Record, apply_load
from despina.bench.plan import Address, BenchError, Load
from despina.bench.report import Report, summarise
from despina.bench.requests import requests_of
from despina.bench.target import Prompt, RequestFailed, Target
from despina.system.descriptors import allow_many_connections

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


async def run(
    address: Address,
    load: Load,
    *,
    model: str | None = None,
    api_key: str | None = None,
    extra_body: Mapping[str, Any] | None = None,
    on_tick: Callable[[Record], None] = lambda _: None,
) -> Report:
    """Raises `BenchError` if the load cannot start. Once it has, a stop signal cuts it short."""
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise BenchError("--api-key holds a character that no header can. Check how it was copied.")
    allow_many_connections()
    async with _connect(address, model, api_key, extra_body or {}) as target:
        requests = requests_of(load, as_ids=target.takes_ids)
        await _warm_up(target, next(requests)[0], load)
        record = Record()
        await _until_stopped(
            asyncio.create_task(apply_load(target, requests, load, record, on_tick)), record
        )
    return summarise(str(address), target, load, record)


def _connect(
    address: Address, model: str | None, api_key: str | None, extra_body: Mapping[str, Any]
) -> AbstractAsyncContextManager[Target]:
    # Each protocol's libraries take a while to import.
    if address.scheme.startswith("grpc"):
        if extra_body:
            raise BenchError("--extra-body is for the OpenAI routes. Leave it out.")
        from despina.bench import kserve

        return kserve.connect(address, model=model, api_key=api_key)
    from despina.bench import openai

    return openai.connect(address, model=model, api_key=api_key, extra_body=extra_body)


async def _warm_up(target: Target, prompt: Prompt, load: Load) -> None:
    try:
        async with asyncio.timeout(load.timeout_s):
            await target.warm_up(prompt, load.output_tokens)
    except RequestFailed as failure:
        raise BenchError(f"A first request to {target.model} failed: {failure}") from None
    except TimeoutError:
        raise BenchError(
            f"A first request to {target.model} did not finish within {load.timeout_s:g} s. "
            "Check the server, or raise --timeout."
        ) from None


async def _until_stopped(loading: asyncio.Task[None], record: Record) -> None:
    def stop() -> None:
        record.interrupted = loading.cancel() or record.interrupted

    loop = asyncio.get_running_loop()
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop)
    try:
        await loading
    except asyncio.CancelledError:
        if not record.interrupted:
            raise
    finally:
        for number in _STOP_SIGNALS:
            loop.remove_signal_handler(number)
