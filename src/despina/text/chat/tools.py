"""The tools that a chat offers, and which of them the reply may or must call."""

import re
from collections.abc import Mapping
from typing import Any, Self

import msgspec

from despina.errors import InvalidRequest
from despina.system.spelling import did_you_mean, quoted

MAX_TOOLS = 512
NAME_CHARS = r"[\w.:/-]"

_NAME = re.compile(NAME_CHARS + "{1,128}")
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(msgspec.Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False  # Even a call that the model chooses freely must fit the schema.
    other_keys: dict[str, Any] = {}  # For the template, as they were sent.

    @property
    def schema(self) -> dict[str, Any]:
        return self.parameters or _NO_ARGUMENTS

    def for_template(self) -> dict[str, Any]:
        """The same keys in the same order, whichever API brought the tool."""
        own = {"name": self.name, "description": self.description, "parameters": self.parameters}
        function = {key: value for key, value in own.items() if value is not None}
        return {"type": "function", "function": function | self.other_keys}


class Tools(msgspec.Struct, frozen=True):
    offered: list[Tool]  # The prompt shows them all.
    allowed: dict[str, Tool]  # Those that may be called, by name.
    required: bool = False
    parallel: bool = True

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> Self | None:
        """From `tools`, `tool_choice` and `parallel_tool_calls`, as chat completions have them."""
        given, choice = options.get("tools") or [], options.get("tool_choice", "auto")
        if len(given) > MAX_TOOLS:
            raise InvalidRequest(f"has {len(given)}; the limit is {MAX_TOOLS}.", param="tools")
        offered = [_read_tool(each, "tools") for each in given]
        tools = {each.name: each for each in offered}
        parallel = options.get("parallel_tool_calls") is not False
        match choice:
            case "none" | "auto" | "required":
                mode, allowed = choice, tools
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(named)}}:
                allowed = _chosen(named[:MAX_TOOLS], tools)
            case {"function": _}:
                mode, allowed, parallel = "required", _chosen([choice], tools), False
            case _:
                raise InvalidRequest(
                    "must be none, auto, required, a function or allowed_tools.",
                    param="tool_choice",
                )
        if mode == "required" and not allowed:
            raise InvalidRequest("is required, but tools is empty.", param="tool_choice")
        if mode == "none" or not allowed:
            return None
        return cls(offered, allowed, mode == "required", parallel)

    @property
    def need_grammar(self) -> bool:
        is_narrowed = any(each.name not in self.allowed for each in self.offered)
        return self.required or is_narrowed or any(each.strict for each in self.allowed.values())


def _chosen(named: list[Any], tools: Mapping[str, Tool]) -> dict[str, Tool]:
    names = [_read_tool(each, "tool_choice").name for each in named]
    for name in names:
        if name not in tools:
            raise InvalidRequest(
                f"names {quoted(name)}, which is not in tools.{did_you_mean(name, tools)}",
                param="tool_choice",
            )
    return {name: tools[name] for name in names}


def _read_tool(given: Any, param: str) -> Tool:
    match given:
        case {"function": {"name": str(name), **keys}} if _NAME.fullmatch(name):
            description, parameters = keys.pop("description", None), keys.pop("parameters", None)
            if not (isinstance(description, str | None) and isinstance(parameters, dict | None)):
                raise InvalidRequest(
                    f"needs a string as the description of {name}, and a JSON schema as its "
                    "parameters.",
                    param=param,
                )
            strict = bool(keys.pop("strict", None))
            return Tool(name, description, parameters, strict, {str(x): keys[x] for x in keys})
        case {"type": str(kind)} if kind != "function":
            raise unsupported_tool(kind, param)
    raise InvalidRequest(
        'needs each tool as {"type": "function", "function": {"name": ...}}, with a name of up '
        "to 128 letters, digits, dashes or underscores.",
        param=param,
    )


def unsupported_tool(kind: object, param: str) -> InvalidRequest:
    return InvalidRequest(
        f"has a tool of type {quoted(kind)}. Only functions, which the client runs, are "
        "supported. Remove it.",
        param=param,
    )
