"""From a Messages request to a conversation and its options."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, Required

import msgspec

from despina.api.llms.fields import warn_ignored
from despina.errors import InvalidRequest
from despina.system.spelling import quoted
from despina.text.chat.conversation import (
    ImagePart,
    Message,
    Part,
    ToolCall,
    as_json,
    check_length,
    naming_index,
    with_parts,
)
from despina.text.chat.tools import unsupported_tool
from despina.text.options import ChatOptions

# Claude Code begins its system prompt with a block that differs in every request. No model needs
# it, and it would keep the rest of the prompt from being found in the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header"


class Thinking(msgspec.Struct):
    type: str
    budget_tokens: int | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(ChatOptions, total=False):
    model: str
    messages: Required[list[Any]]
    system: str | list[Any]
    stream: bool
    stop_sequences: list[str]
    thinking: Thinking
    output_config: OutputConfig
    output_format: OutputFormat  # Its name while it was in beta.


FIELD_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}


def read_request(body: MessagesRequest) -> tuple[list[Message], ChatOptions]:
    check_length(len(body["messages"]), "messages")
    if not body["messages"]:
        raise InvalidRequest("is empty. Send at least one message.", param="messages")
    messages = [Message("system", text)] if (text := _system_text(body.get("system", ""))) else []
    for index, given in enumerate(body["messages"]):
        with naming_index(index, "messages"):
            messages += _read_message(given)
    options = _read_options(body)
    if messages[-1].role == "assistant" and not messages[-1].tool_calls:  # A prefill.
        if messages[-1].content:
            options["continue_final_message"] = True
        else:
            messages.pop()
    return messages, options


def _system_text(given: str | list[Any]) -> str:
    texts = []
    for index, block in enumerate([given] if isinstance(given, str) else given):
        with naming_index(index, "system"):
            texts.append(block if isinstance(block, str) else _text_of(block))
    return "\n".join(each for each in texts if not each.startswith(_BILLING_BLOCK))


def _read_message(given: Any) -> Iterator[Message]:
    match given:
        case {"role": "user" | "assistant" | "system" as role, "content": str(text)}:
            yield Message(role, text)
        case {"role": "assistant", "content": list(blocks)}:
            yield _read_answer(blocks)
        case {"role": "user" | "system" as role, "content": list(blocks)}:
            results = [x for x in blocks if isinstance(x, dict) and x.get("type") == "tool_result"]
            yield from map(_read_result, results)
            others = [
                x for x in blocks if not isinstance(x, dict) or x.get("type") != "tool_result"
            ]
            if others or not results:
                yield with_parts(Message(role), map(_part_of, others))
        case _:
            raise InvalidRequest(
                "needs a role of user or assistant, and text or blocks as content."
            )


def _read_answer(blocks: list[Any]) -> Message:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "redacted_thinking"}:
                pass  # Only the service that made it could read it.
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": arguments}:
                calls.append(ToolCall(call_id, name, as_json(arguments)))
            case {"type": "tool_use"}:
                raise InvalidRequest("has a tool_use block that lacks its id, name or input.")
            case _:
                texts.append(_text_of(block))
    return Message("assistant", "\n".join(texts), "\n".join(thoughts), calls)


def _read_result(block: dict[str, Any]) -> Message:
    call_id, content = block.get("tool_use_id"), block.get("content") or ""
    if not (isinstance(call_id, str) and isinstance(content, str | list)):
        raise InvalidRequest("needs a tool_use_id in each tool_result, and text as its content.")
    parts: Iterable[Part] = [content] if isinstance(content, str) else map(_part_of, content)
    return with_parts(Message("tool", tool_call_id=call_id), parts)


def _part_of(block: Any) -> Part:
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return ImagePart(f"data:;base64,{data}")
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return ImagePart(url)
        case {"type": "image"}:
            raise InvalidRequest("needs each image's source as base64 data, or as a url.")
    return _text_of(block)


def _text_of(block: Any) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InvalidRequest(f"has a block of type {quoted(kind)}, which is not supported.")
    raise InvalidRequest('needs each block as {"type": "text", "text": ...}.')


def _read_options(body: MessagesRequest) -> ChatOptions:
    options: ChatOptions = body.copy()
    options["tools"] = list(map(_read_tool, body.get("tools") or ()))
    if "stop_sequences" in body:
        options["stop"] = body["stop_sequences"]
    if choice := body.get("tool_choice"):
        options["tool_choice"] = _read_choice(choice)
        if isinstance(choice, dict) and choice.get("disable_parallel_tool_use"):
            options["parallel_tool_calls"] = False
    config = body.get("output_config") or OutputConfig()
    if form := config.format or body.get("output_format"):
        options["response_format"] = {"type": "json_schema", "schema": form.schema}
    if config.effort:
        options["reasoning_effort"] = config.effort
    if thinking := body.get("thinking"):
        if thinking.budget_tokens is not None:
            warn_ignored("thinking.budget_tokens")
        switches = dict.fromkeys(["enable_thinking", "thinking"], thinking.type != "disabled")
        options["chat_template_kwargs"] = switches | (body.get("chat_template_kwargs") or {})
    return options


def _read_tool(given: dict[str, Any]) -> dict[str, Any]:
    if given.get("type") not in (None, "custom"):
        raise unsupported_tool(given["type"], "tools")
    if not ("name" in given and isinstance(given.get("input_schema"), dict)):
        raise InvalidRequest("needs a name and an input_schema in each tool.", param="tools")
    function = {key: given.get(key) for key in ("name", "description", "strict")}
    return {"type": "function", "function": function | {"parameters": given["input_schema"]}}


def _read_choice(given: str | dict[str, Any]) -> str | dict[str, Any]:
    match given:
        case {"type": "auto" | "none" as mode}:
            return str(mode)
        case {"type": "any"}:
            return "required"
        case {"type": "tool", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
    raise InvalidRequest(
        "needs a type of auto, any or none, or tool and a name.", param="tool_choice"
    )
