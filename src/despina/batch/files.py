"""The input and output files, both JSON Lines, and what a stopped run has left to do."""

import hashlib
import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from despina.errors import StartupError
from despina.system.spelling import quoted

_ROUTE = re.compile(r"/v1(/[a-z_]+)+")
_ID_PREFIX = "batch_req_"
_LINE_START = f'{{"id":"{_ID_PREFIX}'.encode()


class Line(NamedTuple):
    """A request, or else why the line is not one."""

    id: str  # A digest of the model's name and the line, by which a later run knows its answer.
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    fault: str = ""


class Failure(msgspec.Struct):
    code: str
    message: str


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Result(msgspec.Struct):
    id: str
    custom_id: str | None
    response: Response | None
    error: Failure | None


class _Named(msgspec.Struct):
    custom_id: str


class _Request(_Named, kw_only=True):
    method: Literal["POST"] = "POST"
    url: str
    body: msgspec.Raw


class _Body(msgspec.Struct):
    stream: Any = None


def read_lines(path: Path, model: str) -> list[Line]:
    """Raises `StartupError` for a file that cannot be read, but never for one line."""
    try:
        data = path.read_bytes()
        data = data.decode(json.detect_encoding(data), "surrogateescape").encode(
            errors="surrogateescape"
        )
    except (OSError, UnicodeError) as error:
        raise StartupError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None
    first_uses: dict[str, int] = {}
    texts = enumerate(map(bytes.strip, data.splitlines()), 1)
    return [_line(number, text, model, first_uses) for number, text in texts if text]


def _line(number: int, text: bytes, model: str, first_uses: dict[str, int]) -> Line:
    line_id = _ID_PREFIX + hashlib.sha256(b"%a\n%b" % (model, text)).hexdigest()[:32]
    custom_id = None
    try:
        custom_id = msgspec.json.decode(text, type=_Named).custom_id
        if (first := first_uses.setdefault(custom_id, number)) != number:
            line_id += f"_{number}"  # It may be an exact copy.
            raise ValueError(f"line {first} has the same custom_id. Give each its own")
        request = msgspec.json.decode(text, type=_Request)
        if not _ROUTE.fullmatch(request.url):
            raise ValueError(f"url is {quoted(request.url)}. Give a route such as /v1/completions")
        if msgspec.json.decode(request.body, type=_Body).stream:
            raise ValueError("a batch cannot stream. Leave stream out")
    except (ValueError, RecursionError) as error:
        return Line(line_id, custom_id, fault=f"Line {number} is not valid: {error}.")
    return Line(line_id, custom_id, request.url, bytes(request.body))


def resume(path: Path, ids: Collection[str]) -> set[str]:
    """The ids that the output has answers for. Its failures and any torn last line are removed.

    Raises `OSError`, or `StartupError` if it holds anything else, which is then left as it is.
    """
    if not path.is_file():
        return set()
    *whole, torn = path.read_bytes().split(b"\n")
    try:
        results = [(msgspec.json.decode(x, type=Result), x) for x in whole if x.strip()]
        answers = {result.id: text for result, text in results if not result.error}
        is_ours = _LINE_START.startswith(torn[: len(_LINE_START)]) and all(
            x in ids for x in answers
        )
    except (ValueError, RecursionError):
        is_ours = False
    if not is_ours:
        raise StartupError(
            f"{path} holds something other than this model's answers to these requests. Remove it, "
            "or choose another --output-file."
        )
    if torn or len(answers) < len(results):
        path = path.resolve()
        draft = path.with_name(f".{path.name}.resuming")
        draft.touch()
        shutil.copymode(path, draft)
        draft.write_bytes(b"".join(text + b"\n" for text in answers.values()))
        draft.replace(path)
    return set(answers)
