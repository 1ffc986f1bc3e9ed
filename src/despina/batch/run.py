"""Sending a batch's requests to a server, and writing each answer as it comes."""

import asyncio
from collections.abc import Callable, Sequence
from typing import BinaryIO

import aiohttp
import msgspec

from despina.batch.files import Failure, Line, Response, Result

_BUSY, _DOWN = 429, 503
_BUSY_PAUSE_S = 1.0
_RESTART_PAUSES_S = 1, 2, 4, 8, 16, 32, 64


async def answer_all(
    lines: Sequence[Line],
    output: BinaryIO,
    *,
    url: str,
    api_key: str,
    concurrency: int,
    on_result: Callable[[Result], None],
) -> None:
    """Raises `OSError` if the output cannot be written."""
    waiting = iter(lines)

    async def work(session: aiohttp.ClientSession) -> None:
        for line in waiting:
            result = await _answer(session, line)
            output.write(msgspec.json.encode(result) + b"\n")
            output.flush()
            on_result(result)

    async with aiohttp.ClientSession(
        url,
        headers={"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
    ) as session:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(concurrency, len(lines))):
                    group.create_task(work(session))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


async def _answer(session: aiohttp.ClientSession, line: Line) -> Result:
    """Waits out a full queue, and an engine's restart."""
    if line.fault:
        return Result(line.id, line.custom_id, None, Failure("invalid_request", line.fault))
    pauses = iter(_RESTART_PAUSES_S)
    while True:
        result = await _send(session, line)
        status = result.response.status_code if result.response else _DOWN
        pause_s = _BUSY_PAUSE_S if status == _BUSY else status == _DOWN and next(pauses, 0)
        if not pause_s:
            return result
        await asyncio.sleep(pause_s)


async def _send(session: aiohttp.ClientSession, line: Line) -> Result:
    try:
        async with session.post(line.url, data=line.body) as reply:
            body = await reply.read()
    except aiohttp.ClientError as error:
        return Result(line.id, line.custom_id, None, Failure("server_error", f"{error!r}"))
    response = Response(reply.status, reply.headers.get("X-Request-Id", ""), msgspec.Raw(body))
    if reply.ok:
        return Result(line.id, line.custom_id, response, None)
    cause = msgspec.json.decode(body)["error"]
    code = "invalid_request" if reply.status < 500 else "server_error"
    failure = Failure(code, cause["message"] if isinstance(cause, dict) else cause)
    return Result(line.id, line.custom_id, response, failure)
