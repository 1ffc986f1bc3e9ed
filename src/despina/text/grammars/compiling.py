"""Having a grammar built and checked, in a process of its own."""

import asyncio
import logging
import signal
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

import msgspec

from despina.errors import InvalidRequest, Overloaded
from despina.text.chat.formats import ReplyFormat
from despina.text.grammars.constraints import Constraint
from despina.text.grammars.messages import CompileRequest, CompileResult

logger = logging.getLogger(__name__)

MAX_GRAMMAR_CHARS = 2**18
MAX_WAITING_GRAMMARS = 256

_COMPILERS = ThreadPoolExecutor(4, "grammars")
_pending: set[Future[CompileResult]] = set()


async def compiled(
    answer: Constraint | None,
    reply: ReplyFormat | None = None,
    token_ids: Mapping[str, int] | None = None,
) -> str:
    """A grammar for the answer, or for a chat reply that may hold it. Raises `InvalidRequest`."""
    param = answer.param if answer else "tools"
    try:
        request = msgspec.json.encode(CompileRequest(answer, reply, dict(token_ids or {})))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"is not valid JSON: {error}.", param=param) from None
    if len(request) > MAX_GRAMMAR_CHARS:
        raise InvalidRequest(
            f"makes a grammar of {len(request)} characters; the limit is {MAX_GRAMMAR_CHARS}.",
            param=param,
        )
    result = await asyncio.shield(asyncio.wrap_future(_start_compile(request)))
    if result.problem:
        raise InvalidRequest(result.problem, param=result.param or param)
    return result.grammar


@lru_cache(maxsize=256)
def _start_compile(request: bytes) -> Future[CompileResult]:
    if len(_pending) >= MAX_WAITING_GRAMMARS:
        raise Overloaded(f"{MAX_WAITING_GRAMMARS} new grammars are waiting. Try again later.")
    _pending.add(result := _COMPILERS.submit(_check, request))
    result.add_done_callback(_pending.discard)
    return result


def _check(request: bytes) -> CompileResult:
    command = [sys.executable, "-P", "-m", "despina.text.grammars.check"]
    done = subprocess.run(command, input=request, capture_output=True, process_group=0)
    if done.returncode or not done.stdout:
        slow = done.returncode == -signal.SIGALRM
        return CompileResult.invalid(
            "it takes too long to compile" if slow else "it is too deep or too large"
        )
    result = msgspec.json.decode(done.stdout, type=CompileResult)
    if result.unenforced:
        logger.warning("A grammar leaves out a schema's %s.", ", ".join(result.unenforced))
    return result
