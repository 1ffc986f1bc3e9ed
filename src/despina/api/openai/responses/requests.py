"""From a Responses request to a conversation and its options."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from despina.api.llms.fields import warn_ignored
from despina.errors import InvalidRequest
from despina.system.spelling import quoted
from despina.text.chat.conversation import (
    ImagePart,
    Message,
    Part,
    ToolCall,
    joined,
    naming_index,
    with_parts,
)
from despina.text.chat.tools import unsupported_tool
from despina.text.options import ChatOptions

_ROLES = {"developer": "system", "system": "system", "user": "user", "assistant": "assistant"}


class TextConfig(msgspec.Struct, omit_defaults=True):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class ReasoningConfig(msgspec.Struct):
    effort: str | None = None
    summary: str | None = None  # The reasoning comes whole instead.


class ResponsesRequest(ChatOptions, total=False):
    model: str
    input: str | list[Any]
    instructions: str
    previous_response_id: str
    store: bool
    stream: bool
    max_output_tokens: int
    text: TextConfig
    reasoning: ReasoningConfig
    include: list[str]
    top_logprobs: int
    truncation: Literal["auto", "disabled"]
    metadata: dict[str, Any]


FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "logprobs": "top_logprobs",
}


def read_items(items: Sequence[Any]) -> list[Message]:
    """The reasoning, text and calls of one turn are several items, and make one message."""
    turns: list[list[Message]] = []
    has_calls = False  # The latest turn.
    for index, item in enumerate(items):
        with naming_index(index, "input"):
            part = _read_item(item)
        is_answer = turns and turns[-1][-1].role == part.role == "assistant"
        if is_answer and (part.tool_calls or has_calls or not turns[-1][-1].content):
            turns[-1].append(part)
        else:
            turns.append([part])
            has_calls = False
        has_calls |= bool(part.tool_calls)
    return [joined(each, separator="") for each in turns]


def _read_item(item: Any) -> Message:
    match item:
        case {"type": "function_call", "call_id": str(call_id), "name": str(name)}:
            arguments = item.get("arguments")
            call = ToolCall(call_id, name, arguments if isinstance(arguments, str) else "")
            return Message("assistant", tool_calls=[call])
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            return with_parts(Message("tool", tool_call_id=call_id), _parts_of(output))
        case {"type": "function_call" | "function_call_output" as kind}:
            needed = "name" if kind == "function_call" else "output"
            raise InvalidRequest(f"is a {kind} that lacks its call_id or its {needed}.")
        case {"type": "reasoning"}:
            parts = item.get("content") or item.get("summary") or ""
            texts = (each for each in _parts_of(parts) if isinstance(each, str))
            return Message("assistant", reasoning="\n".join(texts))
        case {"type": str(kind)} if kind != "message":
            raise InvalidRequest(f"is an item of type {quoted(kind)}, which is not supported.")
        case {"role": str(role), "content": content} if role in _ROLES:
            return with_parts(Message(_ROLES[role]), _parts_of(content))
    raise InvalidRequest(f"needs content, and a role of {', '.join(_ROLES)}.")


def _parts_of(content: Any) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [*map(_read_part, content if isinstance(content, list) else [None])]


def _read_part(part: Any) -> Part:
    match part:
        case {"type": "input_image", "image_url": str(url)}:
            return ImagePart(url)
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": str(kind)} if not kind.endswith("text"):
            raise InvalidRequest(f"has a part of type {quoted(kind)}. Send text, or an image_url.")
    raise InvalidRequest('needs a string, or parts such as {"type": "input_text", "text": ...}.')


def read_options(body: ResponsesRequest) -> ChatOptions:
    options: ChatOptions = body.copy()
    options["tools"] = [_read_tool(each, "tools") for each in body.get("tools") or ()]
    match body.get("tool_choice"):
        case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
            tools = [_read_tool(each, "tool_choice") for each in allowed]
            options["tool_choice"] = {"allowed_tools": {"mode": mode, "tools": tools}}
        case dict(choice):
            options["tool_choice"] = _read_tool(choice, "tool_choice")
    if "max_output_tokens" in body:
        options["max_tokens"] = body["max_output_tokens"]
    if effort := body.get("reasoning", ReasoningConfig()).effort:
        options["reasoning_effort"] = effort
    text = body.get("text", TextConfig())
    if text.format:
        options["response_format"] = text.format | {"json_schema": text.format}
    if text.verbosity:
        warn_ignored("text.verbosity")
    if body.get("truncation") == "auto":
        warn_ignored("truncation")
    return options


def logprobs_of(body: ResponsesRequest) -> int | None:
    is_included = "message.output_text.logprobs" in body.get("include", ())
    return body.get("top_logprobs") or (0 if is_included else None)


def _read_tool(given: Any, param: str) -> dict[str, Any]:
    match given:
        case {"type": "function", "name": str()}:
            keys = "name", "description", "parameters", "strict"
            return {"type": "function", "function": {key: given.get(key) for key in keys}}
        case {"type": str(kind)} if kind != "function":
            raise unsupported_tool(kind, param)
    raise InvalidRequest('needs each tool as {"type": "function", "name": ...}.', param=param)
