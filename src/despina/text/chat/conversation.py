"""A conversation, whichever API it came by."""

import json
import secrets
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import msgspec

from despina.errors import InvalidRequest

MAX_MESSAGES = 16384
IMAGE = f"<image {secrets.token_hex(16)}>"  # It marks one's place in a text. No client can know it.

_ID_CHARS = string.ascii_letters + string.digits
_OWN_KEYS = {"role", "content", "reasoning", "reasoning_content", "tool_calls", "tool_call_id"}

as_json = json.JSONEncoder(ensure_ascii=False).encode  # As chat templates write it.


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # A JSON object, or the start of one if the reply was cut short.


class Message(msgspec.Struct, frozen=True):
    role: str  # system, user, assistant or tool, unless the template knows more.
    content: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""  # Of the call that a tool's message answers.
    other_keys: Mapping[str, Any] = {}  # For the template, as they were sent.
    images: Sequence[Any] = ()  # One for each `IMAGE` in the content.


class ImagePart(NamedTuple):
    source: Any  # A URL, or from Python the bytes of a file or a Pillow image.


Part = str | ImagePart


def with_parts(message: Message, parts: Iterable[Part]) -> Message:
    """Texts that follow one another each get a line."""
    pieces, images = [], list[Any]()
    for is_text, run in groupby(parts, lambda each: isinstance(each, str)):
        listed: list[Any] = [*run]
        pieces.append("\n".join(listed) if is_text else IMAGE * len(listed))
        images += [] if is_text else [each.source for each in listed]
    return msgspec.structs.replace(message, content="".join(pieces), images=images or ())


def no_images() -> InvalidRequest:
    return InvalidRequest(
        "has an image, but this model takes none here. Send text alone, or see the warnings in "
        "the server's log.",
        param="prompt",
    )


def new_call_id() -> str:
    """Nine letters or digits, which even Mistral's templates take as they are."""
    return "".join(secrets.choice(_ID_CHARS) for _ in range(9))


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Empty if the model broke them or was cut off: the conversation must be able to go on."""
    try:
        return msgspec.json.decode(call.arguments, type=dict)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return {}


def joined(messages: Sequence[Message], separator: str = "\n\n") -> Message:
    """Several messages of one role as one."""
    return msgspec.structs.replace(
        messages[-1],
        content=separator.join(each.content for each in messages if each.content),
        reasoning=separator.join(each.reasoning for each in messages if each.reasoning),
        tool_calls=[call for each in messages for call in each.tool_calls],
        images=tuple(image for each in messages for image in each.images),
    )


def check_length(num_messages: int, param: str) -> None:
    if num_messages > MAX_MESSAGES:
        raise InvalidRequest(
            f"makes a conversation of {num_messages} messages; the limit is {MAX_MESSAGES}. "
            "Drop or summarise the earliest.",
            param=param,
        )


def read_messages(given: Sequence[Any]) -> list[Message]:
    """From the form that chat completions, `transformers` and `LLM.chat` share."""
    check_length(len(given), "messages")
    messages = []
    for index, message in enumerate(given):
        with naming_index(index, "messages"):
            messages.append(_read_message(message))
    return messages


@contextmanager
def naming_index(index: int, param: str) -> Iterator[None]:
    """An error's problem then continues "messages at index 3 ..."."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"at index {index} {error.problem}", param=param) from None


def _read_message(given: Any) -> Message:
    if isinstance(given, Message):
        return given
    if not isinstance(given, Mapping):
        raise InvalidRequest('must look like {"role": "user", "content": "Hello"}.')
    role, content, calls = given.get("role"), given.get("content"), given.get("tool_calls") or []
    if not role or not isinstance(role, str):
        raise InvalidRequest("needs a role, such as system, user or assistant.")
    if content is None and role in ("assistant", "tool"):
        content = ""
    elif not isinstance(content, str | list):
        raise InvalidRequest("needs content: a string, or a list of parts.")
    if not isinstance(calls, list):
        raise InvalidRequest("needs a list as tool_calls.")
    reasoning = given.get("reasoning_content") or given.get("reasoning")
    message = Message(
        "system" if role == "developer" else role,
        content if isinstance(content, str) else "",
        reasoning if isinstance(reasoning, str) else "",
        list(map(_read_call, calls)),
        str(given.get("tool_call_id") or ""),
        # Clients send back whole replies, with null in every unused field; templates test for keys.
        {key: value for key, value in given.items() if key not in _OWN_KEYS and value is not None},
    )
    return message if isinstance(content, str) else with_parts(message, map(_read_part, content))


def _read_part(part: Any) -> Part:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return ImagePart(url)
        case {"type": "image", "image": source} | {"type": "image", "url": source}:
            return ImagePart(source)
    raise InvalidRequest(
        'has a part that is not text or an image. Use {"type": "text", "text": ...} or '
        '{"type": "image_url", "image_url": {"url": ...}}.'
    )


def _read_call(given: Any) -> ToolCall:
    match given:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or "{}"
            try:
                text = arguments if isinstance(arguments, str) else as_json(arguments)
            except (TypeError, ValueError, RecursionError):
                raise InvalidRequest("has a call whose arguments are not JSON.") from None
            return ToolCall(str(given.get("id") or ""), name, text)
    raise InvalidRequest('needs each call as {"id": ..., "function": {"name": ...}}.')
