"""Reading a request's fields: which work, which may be ignored, and which must be refused."""

import asyncio
import json
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from aiohttp import web

from despina.api.bodies import bounded_json, decode_json, json_object, not_json, read_body
from despina.errors import InvalidRequest
from despina.system.spelling import did_you_mean, quoted
from despina.text.chat.conversation import MAX_MESSAGES
from despina.text.options import Schema, checked, option_names

logger = logging.getLogger(__name__)

MAX_UNKNOWN_FIELDS = 64

_NEAR_MISS = 0.8  # How alike two names must be, from 0 to 1.
_MOST_WARNINGS = 256
_LARGE_BYTES = 2**20  # Decoding so much takes some milliseconds.
_SPLIT_LEVELS = 4
_SPLITTABLE = re.compile(rb"\s*(?:(?P<object>\{)|\[\s*[\[{])")

# They cannot change the answer.
_HARMLESS = {
    *("cache_control", "inference_geo", "max_tool_calls", "metadata", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "request_id"),
    *("safety_identifier", "service_tier", "spaces_between_special_tokens", "speed", "store"),
    *("parallel_tool_calls", "stream_options", "user"),  # Where a route does not read them.
}
# Features that despina lacks, each with the values, besides null, that do not ask for it.
_LACKING: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "background": (False,),
    "chat_template": (),
    "container": (),
    "conversation": (),
    "detokenize": (True,),
    "documents": ([],),
    "echo": (False,),  # In chat.
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "kv_transfer_params": (),
    "logits_processors": ([],),
    "lora_request": (),
    "mcp_servers": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "prompt": (),  # In Responses, a stored one.
    "prompt_embeds": (),
    "return_context_logits": (False,),
    "return_tokens_as_token_ids": (False,),
    "suffix": ("",),
    "thinking_token_budget": (),
    "tool_choice": ("none", "auto"),  # In completions, as are tools.
    "tools": ([],),
    "top_p_min": (0,),
    "web_search_options": (),
}

_warned: set[str] = set()


async def read_fields(request: web.Request, schema: type[Schema]) -> Schema:
    body = await read_body(request)
    if len(body) < _LARGE_BYTES:
        return parse(body, schema)
    return await asyncio.to_thread(parse, body, schema)


def parse(body: bytes, schema: type[Schema]) -> Schema:
    fields = json_object(body) if len(body) < _LARGE_BYTES else _large_object(body)
    known = option_names(schema)
    others = {name: fields.pop(name) for name in fields.keys() - known}
    _check_others({k: v for k, v in others.items() if v is not None and k not in _HARMLESS}, known)
    return checked(fields, schema)


def warn_ignored(name: str) -> None:
    """Once for each name, so that a busy client does not fill the log."""
    if (shown := quoted(name)) not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(shown)
        logger.warning("The field %s has no effect here. It is ignored in all requests.", shown)


def _check_others(fields: Mapping[str, Any], known: Collection[str]) -> None:
    if len(fields) > MAX_UNKNOWN_FIELDS:
        raise InvalidRequest(
            f"The body has {len(fields)} unknown fields; the limit is {MAX_UNKNOWN_FIELDS}."
        )
    for name, value in sorted(fields.items()):
        if name in _LACKING:
            if value not in (neutral := _LACKING[name]):
                other = f", or send {json.dumps(neutral[0])}" if neutral else ""
                raise InvalidRequest(f"is not supported. Leave it out{other}.", param=name)
        elif advice := did_you_mean(name, known, _NEAR_MISS):
            raise InvalidRequest(f"is not a known option.{advice}", param=name[:100])
        else:
            warn_ignored(name)


def _large_object(body: bytes) -> dict[str, Any]:
    try:
        fields = _decode_in_parts(bounded_json(body), _SPLIT_LEVELS, None)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise not_json(error) from None
    return fields if isinstance(fields, dict) else json_object(b"[]")


def _decode_in_parts(text: bytes | msgspec.Raw, levels: int, field: str | None) -> Any:
    """The decoder holds the GIL, so the event loop runs only between two of its calls."""
    found = len(text) >= _LARGE_BYTES and levels and _SPLITTABLE.match(memoryview(text))
    if not found:
        return decode_json(text)
    if found["object"]:
        members = msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items()
        return {key: _decode_in_parts(x, levels - 1, field or key[:100]) for key, x in members}
    items = msgspec.json.decode(text, type=list[msgspec.Raw])
    if len(items) > MAX_MESSAGES:
        raise InvalidRequest(
            f"holds a list of {len(items)} items; the limit is {MAX_MESSAGES}. Send fewer.",
            param=field or "The body",
        )
    return [_decode_in_parts(each, levels - 1, field) for each in items]
