"""Reading a call's arguments in a model's own syntax, and passing them on as JSON.

Each reader gives whether it came to their end.
"""

import ast
import json
import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import msgspec

from despina.text.chat.conversation import as_json
from despina.text.chat.formats import Markup, Tags, visible
from despina.text.chat.parsing.scanner import Reading, Scanner, Sink
from despina.text.schemas import json_type, types_of

_SCALAR = re.compile(r"[\w.+-]*")
_DEPTH_STEPS = {"{": 1, "[": 1, "}": -1, "]": -1}
_CONTROL_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}


def read_json(scanner: Scanner, sink: Sink) -> Reading[bool]:
    """One value, as it was written. Markup where no JSON could be ends it early."""
    if not (yield from scanner.peek(("{", "[", '"'))):
        sink(scalar := (yield from scanner.span(_SCALAR)))
        return bool(scalar)
    depth = 0
    while (mark := (yield from scanner.until(('"', "<", "`", *_DEPTH_STEPS), sink))) not in "<`":
        sink(scanner.take(1))
        if mark == '"':
            yield from _read_string(scanner, sink)
        if not (depth := depth + _DEPTH_STEPS.get(mark, 0)):
            return True
    return False


def read_tags(scanner: Scanner, sink: Sink, tags: Tags, schema: Mapping[str, Any]) -> Reading[bool]:
    # The white space before a value's closing tag is markup, and the model may leave it out.
    closing = visible(tags.after_value)[0]
    ends = ("".join(takewhile(str.isspace, tags.after_value)) + closing, closing)
    properties, separator = schema.get("properties"), "{"
    while (yield from scanner.expect(tags.before_key)):
        pieces: list[str] = []
        found = yield from scanner.until(
            (tags.before_string[0], tags.before_json[0]), pieces.append
        )
        if not found:
            break
        key, is_string = "".join(pieces).strip(), found == tags.before_string[0]
        yield from scanner.expect(tags.before_string if is_string else tags.before_json)
        if tags.before_string != tags.before_json:
            types = {"string"} if is_string else set()
        else:
            types = types_of(properties.get(key) if isinstance(properties, dict) else None, schema)
        sink(f"{separator}{as_json(key)}: ")
        separator = ", "
        if not (yield from _read_value(scanner, sink, types, ends)) and scanner.ran_out:
            return False
    if scanner.ran_out:
        return False
    sink("{}" if separator == "{" else "}")
    return True


def read_quoted(scanner: Scanner, sink: Sink, quote: str, closing: Markup) -> Reading[bool]:
    marks, depth = (quote, ":", ",", *_DEPTH_STEPS, *closing), 0
    while True:
        pieces: list[str] = []
        mark = yield from scanner.until(marks, pieces.append)
        if not mark or mark in closing:
            return False
        if word := "".join(pieces).strip():
            sink(as_json(word.strip('"') if mark == ":" else _value_of(word, set())))
        scanner.take(len(mark))
        if mark == quote:
            yield from _read_bare_string(scanner, sink, (quote,))
        else:
            sink(mark + " " * (mark in ":,"))
        if (depth := depth + _DEPTH_STEPS.get(mark, 0)) <= 0:
            return True


def _read_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    """The rest of one. Models forget to escape line breaks."""

    def escaped(text: str) -> None:
        sink(text if text.isprintable() else text.translate(_CONTROL_ESCAPES))

    while mark := (yield from scanner.until(('"', '\\"', "\\\\"), escaped)):
        sink(scanner.take(len(mark)))
        if mark == '"':
            return


def _read_bare_string(scanner: Scanner, sink: Sink, ends: Markup) -> Reading[bool]:
    sink('"')
    end = yield from scanner.until(ends, lambda text: sink(as_json(text)[1:-1]))
    scanner.take(len(end))
    if end or not scanner.ran_out:
        sink('"')
    return bool(end)


def _read_value(scanner: Scanner, sink: Sink, types: set[str], ends: Markup) -> Reading[bool]:
    """A value whose type is certain is passed on as it comes, and any other once it is whole."""
    if types == {"string"}:
        return (yield from _read_bare_string(scanner, sink, ends))
    pieces: list[str] = []
    is_nested = types and "string" not in types and (yield from scanner.peek(("{", "[")))
    if is_nested:
        yield from read_json(scanner, sink)
    end = yield from scanner.until(ends, pieces.append)
    scanner.take(len(end))
    if not is_nested and (end or not scanner.ran_out):
        sink(as_json(_value_of("".join(pieces), types)))
    return bool(end)


def _value_of(text: str, types: set[str]) -> Any:
    """What it spells in JSON, unless the schema would rather have the text itself."""
    try:  # Some templates write these three as Python does.
        is_python = text.strip() in ("True", "False", "None")
        value = ast.literal_eval(text.strip()) if is_python else msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text
    kind = json_type(value)
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return value if fits or "string" not in types else text
