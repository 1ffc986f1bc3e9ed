"""Turning the options for structured output into one grammar that is known to compile."""

import asyncio
import json
import signal
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from despina.errors import InvalidRequest, Overloaded
from despina.system.spelling import quoted

MAX_GRAMMAR_CHARS = 2**18
MAX_WAITING_GRAMMARS = 256

Kind = Literal["json_schema", "regex", "grammar", "lark", "choice"]  # "grammar": GBNF or Lark.

# Free white space lets a model fill its budget with nothing else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_GUIDED: dict[str, Kind] = {
    "json": "json_schema",
    "regex": "regex",
    "grammar": "grammar",
    "choice": "choice",
}
_FORMATS = "text, json_object, json_schema, json, regex or ebnf"
_COMPILERS = ThreadPoolExecutor(4, "vetting")
_pending: set[Future[dict[str, str]]] = set()


class Constraint(NamedTuple):
    kind: Kind
    text: str
    param: str  # The request's field that asked for it.


def constraint(kind: Kind, given: Any, param: str) -> Constraint:
    if kind == "json_schema":
        given = styled_schema(given, param)
    elif kind == "choice":
        if not (given and isinstance(given, list) and all(isinstance(x, str) for x in given)):
            raise InvalidRequest("must be a list of strings, and not empty.", param=param)
        given = json.dumps(given)
    elif not isinstance(given, str):
        raise InvalidRequest(f"needs its {kind} as a string.", param=param)
    return Constraint(kind, given, param)


def any_json_object(param: str) -> Constraint:
    return constraint("json_schema", {"type": "object"}, param)


def styled_schema(given: Any, param: str) -> str:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
        if isinstance(schema, dict):
            return json.dumps({"x-guidance": _JSON_STYLE} | schema, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequest(
            f"has a schema that is not valid JSON: {error}.", param=param
        ) from None
    raise InvalidRequest('needs a JSON schema, such as {"type": "object"}.', param=param)


def requested(options: Mapping[str, Any]) -> Constraint | None:
    """The constraint in the options, under OpenAI's, `trtllm-serve`'s or vLLM's field names."""
    found = [
        constraint(kind, options[param], param)
        for name, kind in _GUIDED.items()
        if (param := f"guided_{name}") in options
    ]
    for name, given in options.get("structured_outputs", {}).items():
        if name in _GUIDED and given is not None:
            found.append(constraint(_GUIDED[name], given, "structured_outputs"))
        elif name == "json_object" and given:
            found.append(any_json_object("structured_outputs"))
        elif given:
            raise InvalidRequest(
                f"may hold json_object, {', '.join(_GUIDED)}; not {quoted(name)}.",
                param="structured_outputs",
            )
    if formatted := _of_format(options.get("response_format") or {"type": "text"}):
        found.append(formatted)
    if len(found) > 1:
        raise InvalidRequest(f"cannot be combined with {found[0].param}.", param=found[1].param)
    return found[0] if found else None


async def compiled(main: Constraint, answer: Constraint | None = None) -> str:
    """`main` may refer to the other as @answer. Raises `InvalidRequest`."""
    param = (answer or main).param
    parts = {name: each[:2] for name, each in (("main", main), ("answer", answer)) if each}
    if (size := sum(len(text) for _, text in parts.values())) > MAX_GRAMMAR_CHARS:
        raise InvalidRequest(
            f"makes a grammar of {size} characters; the limit is {MAX_GRAMMAR_CHARS}.", param=param
        )
    result = await asyncio.shield(asyncio.wrap_future(_start_compile(json.dumps(parts))))
    if "error" in result:
        cause = " ".join(result["error"].split())[:500].rstrip(".")
        raise InvalidRequest(f"is not a valid grammar: {cause}. Correct it.", param=param)
    return result["grammar"]


def _of_format(given: Mapping[str, Any]) -> Constraint | None:
    param = "response_format"
    match given.get("type"):
        case "text":
            return None
        case "json_object":
            return any_json_object(param)
        case "json_schema" if isinstance(named := given.get("json_schema"), dict):
            return constraint("json_schema", named.get("schema", {}), param)
        case "json" | "json_schema":
            return constraint("json_schema", given.get("schema"), param)
        case "regex":
            return constraint("regex", given.get("regex"), param)
        case "ebnf":
            return constraint("grammar", given.get("ebnf"), param)
    raise InvalidRequest(f"needs a type of {_FORMATS}.", param=param)


@lru_cache(maxsize=256)
def _start_compile(parts: str) -> Future[dict[str, str]]:
    if len(_pending) >= MAX_WAITING_GRAMMARS:
        raise Overloaded(f"{MAX_WAITING_GRAMMARS} new grammars are waiting. Try again later.")
    _pending.add(result := _COMPILERS.submit(_compile_in_subprocess, parts))
    result.add_done_callback(_pending.discard)
    return result


def _compile_in_subprocess(parts: str) -> dict[str, str]:
    command = [sys.executable, "-P", "-m", "despina.text.grammar_check"]
    done = subprocess.run(command, input=parts.encode(), capture_output=True, process_group=0)
    if done.returncode or not done.stdout:
        slow = done.returncode == -signal.SIGALRM
        return {"error": "it takes too long to compile" if slow else "it is too deep or too large"}
    return json.loads(done.stdout)  # type: ignore[no-any-return]
