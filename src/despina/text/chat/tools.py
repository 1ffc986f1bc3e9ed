"""The tools that a chat offers, and how each family of models writes a call."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from despina.errors import InvalidRequest
from despina.system.spelling import did_you_mean, quoted
from despina.text.grammars import styled_schema

MAX_TOOLS = 512

_NAME = re.compile(r"[\w.:/-]{1,128}")
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, answer in this form:
<tool_call>
{{"name": "its name", "arguments": {{...}}}}
</tool_call>"""


class CallFormat(NamedTuple):
    """In the Lark expressions, OPEN, CLOSE and ARGS stand for the markers, and NAME for a name."""

    marker: str  # After which calls come.
    calls: str  # Of `call`, and MORE for the further ones.
    more: str
    call: str = '"{\\"name\\": \\"NAME\\", \\"arguments\\": " SCHEMA "}"'
    bare: bool = False  # A call may begin the answer with no marker.
    known_to_template: bool = True


_TAGGED = '"\\n" call "\\n" CLOSE'
QWEN = CallFormat("<tool_call>", f"OPEN {_TAGGED} MORE", f'("\\n" OPEN {_TAGGED})*')
LLAMA = CallFormat(
    "<|python_tag|>",
    "call MORE",
    '("; " call)*',
    '"{\\"name\\": \\"NAME\\", \\"parameters\\": " SCHEMA "}"',
    bare=True,
)
MISTRAL = CallFormat("[TOOL_CALLS]", 'OPEN " "? "[" call MORE "]"', '(", " call)*')
LATER_MISTRAL = CallFormat("[TOOL_CALLS]", "OPEN call MORE", "(OPEN call)*", '"NAME" ARGS SCHEMA')
TAUGHT = QWEN._replace(known_to_template=False)  # For any other model, by a system prompt.


def format_of(template: str) -> CallFormat:
    if MISTRAL.marker in template:
        return LATER_MISTRAL if "[ARGS]" in template else MISTRAL
    if QWEN.marker in template and not re.search("<function=|<arg_key>", template):
        return QWEN
    return LLAMA if "ipython" in template and '"parameters"' in template else TAUGHT


@dataclass(frozen=True)
class Tools:
    offered: list[dict[str, Any]]  # As they were sent.
    schemas: dict[str, Any]  # Of the arguments, for those that may be called.
    required: bool
    strict: bool  # Even a call that the model chooses freely must fit its schema.
    parallel: bool

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> Self | None:
        offered, choice = options.get("tools") or [], options.get("tool_choice", "auto")
        if len(offered) > MAX_TOOLS:
            raise InvalidRequest(f"has {len(offered)}; the limit is {MAX_TOOLS}.", param="tools")
        functions = [_function(each, "tools") for each in offered]
        schemas = {each["name"]: each.get("parameters") or _NO_ARGUMENTS for each in functions}
        if choice == "none" or (choice == "auto" and not offered):
            return None
        parallel = options.get("parallel_tool_calls") is not False
        if choice not in ("auto", "required"):
            if isinstance(choice, str):
                raise InvalidRequest("must be none, auto, required or a tool.", param="tool_choice")
            if (name := _function(choice, "tool_choice")["name"]) not in schemas:
                raise InvalidRequest(
                    f"names {quoted(name)}, which is not in tools.{did_you_mean(name, schemas)}",
                    param="tool_choice",
                )
            schemas, parallel = {name: schemas[name]}, False
        elif not offered:
            raise InvalidRequest("is required, but tools is empty.", param="tool_choice")
        strict = any(each.get("strict") for each in functions)
        return cls(offered, schemas, choice != "auto", strict, parallel)

    def rules(self, form: CallFormat, spell: Mapping[str, str], *, after_marker: bool) -> str:
        """Lark for `calls`. `spell` has each marker as a terminal."""

        def filled(expression: str, **more: str) -> str:
            words = {"OPEN": form.marker, "CLOSE": "</tool_call>", "ARGS": "[ARGS]"}
            words = {word: spell[marker] for word, marker in words.items()} | more
            return re.sub("|".join(words), lambda found: words[found[0]], expression)

        calls = form.calls.replace("MORE", form.more * self.parallel)
        choices = [
            filled(form.call, NAME=name, SCHEMA=f"%json {styled_schema(schema, 'tools')}")
            for name, schema in self.schemas.items()
        ]
        calls = filled(calls.removeprefix("OPEN") if after_marker else calls)
        return f"calls: {calls}\ncall: {' | '.join(choices)}"


def with_parsed_calls(message: dict[str, Any], index: int) -> dict[str, Any]:
    """Clients send a call's arguments as a string, and templates take them as an object."""
    if not isinstance(calls := message.get("tool_calls") or [], list):
        raise InvalidRequest(f"at index {index} needs a list as tool_calls.", param="messages")
    parsed = []
    for call in calls:
        function = _function(call, "messages")
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            raise InvalidRequest(
                f"at index {index} has a call whose arguments are not JSON.", param="messages"
            ) from None
        parsed.append(call | {"function": function | {"arguments": arguments}})
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"tool_calls": parsed} if parsed else others


def taught(messages: Sequence[dict[str, Any]], tools: Tools | None) -> list[dict[str, Any]]:
    """For a template that knows no tools: they, the calls and the results, as plain text."""
    plain = []
    for message in messages:
        role, lines = message["role"], [message["content"]]
        for function in (call["function"] for call in message.get("tool_calls", ())):
            call = {"name": function["name"], "arguments": function["arguments"]}
            lines.append(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>")
        if role == "tool":
            role, lines = "user", ["<tool_response>", *lines, "</tool_response>"]
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        plain.append(others | {"role": role, "content": "\n".join(filter(None, lines))})
    if tools and plain:
        listed = "\n".join(json.dumps(x["function"], ensure_ascii=False) for x in tools.offered)
        system = f"{plain.pop(0)['content']}\n\n" if plain[0]["role"] == "system" else ""
        plain.insert(0, {"role": "system", "content": system + _INSTRUCTIONS.format(tools=listed)})
    return plain


def _function(given: Any, param: str) -> dict[str, Any]:
    function = given.get("function") if isinstance(given, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not (function and isinstance(name, str) and _NAME.fullmatch(name)):
        raise InvalidRequest(
            'needs each tool as {"type": "function", "function": {"name": ...}}, with a name of up '
            "to 128 letters, digits, dashes or underscores.",
            param=param,
        )
    return function  # type: ignore[no-any-return]
