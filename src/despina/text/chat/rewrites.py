"""Turning any valid conversation into one that a strict chat template takes.

Each rewrite has a probe: a short conversation of the kind that it removes. It is used for a
template that refuses the probe, or that leaves out some of its words.
"""

import hashlib
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from despina.text.chat.conversation import Message, ToolCall, arguments_of, joined
from despina.text.chat.formats import CallFormat, write_calls


class Rewrite(NamedTuple):
    apply: Callable[[list[Message]], list[Message]]
    probe: list[Message]


def with_paired_ids(messages: list[Message]) -> list[Message]:
    """Each call has an id, and each result its call's id and name, even if the client sent none."""
    paired: list[Message] = []
    unanswered: dict[str, str] = {}  # The latest calls' names, by id.
    for message in messages:
        if message.tool_calls:
            calls = [
                ToolCall(call.id or f"{len(paired):05}{index:04}", call.name, call.arguments)
                for index, call in enumerate(message.tool_calls)
            ]
            message, unanswered = replace(message, tool_calls=calls), {x.id: x.name for x in calls}
        elif message.role == "tool":
            call_id = message.tool_call_id or next(iter(unanswered), "")
            if name := unanswered.pop(call_id, None):
                other_keys = {"name": name, **message.other_keys}
                message = replace(message, tool_call_id=call_id, other_keys=other_keys)
        paired.append(message)
    return paired


def with_calls_as_text(messages: list[Message], form: CallFormat) -> list[Message]:
    """For a template that knows no calls and no results."""
    plain = []
    for message in messages:
        if message.tool_calls:
            calls = write_calls(form, [(x.name, arguments_of(x)) for x in message.tool_calls])
            content = "\n".join(filter(None, [message.content, calls]))
            message = replace(message, content=content, tool_calls=())
        plain.append(_as_user(message) if message.role == "tool" else message)
    return plain


def with_instructions(messages: list[Message], text: str) -> list[Message]:
    has_system = messages[0].role == "system"
    return [joined([*messages[:has_system], Message("system", text)]), *messages[has_system:]]


def _as_user(result: Message) -> Message:
    content = f"<tool_response>\n{result.content}\n</tool_response>"
    return Message("user", content, images=result.images)


def _short_ids(messages: list[Message]) -> list[Message]:
    def short(given: str) -> str:
        fits = len(given) == 9 and given.isascii() and given.isalnum()
        return given if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    return [
        replace(
            each,
            tool_calls=[ToolCall(short(x.id), x.name, x.arguments) for x in each.tool_calls],
            tool_call_id=short(each.tool_call_id) if each.role == "tool" else "",
        )
        for each in messages
    ]


def _no_stray_results(messages: list[Message]) -> list[Message]:
    """Clients that trim a history can cut a call off from its result."""
    kept: list[Message] = []
    for message in messages:
        follows_call = kept and (kept[-1].tool_calls or kept[-1].role == "tool")
        kept.append(_as_user(message) if message.role == "tool" and not follows_call else message)
    return kept


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call is followed by its own result."""
    exchanges: list[list[Message]] = []
    by_id: dict[str, list[Message]] = {}  # Those of the latest turn.
    for message in messages:
        if message.role == "tool" and message.tool_call_id in by_id:
            by_id[message.tool_call_id].append(message)
        elif message.tool_calls:
            first, *others = message.tool_calls
            turns = [[replace(message, tool_calls=[first])]]
            turns += ([Message(message.role, tool_calls=[call])] for call in others)
            by_id = {turn[0].tool_calls[0].id: turn for turn in turns}
            exchanges += turns
        else:
            exchanges.append([message])
    return [message for exchange in exchanges for message in exchange]


def _no_content_beside_reasoning(messages: list[Message]) -> list[Message]:
    return [
        replace(each, content="", reasoning=f"{each.reasoning}\n\n{each.content}")
        if each.tool_calls and each.reasoning and each.content
        else each
        for each in messages
    ]


def _one_system_turn(messages: list[Message]) -> list[Message]:
    """A later one is the user's, so that it keeps its place and the prefix stays cached."""
    count = next((i for i, each in enumerate(messages) if each.role != "system"), len(messages))
    later = [replace(x, role="user") if x.role == "system" else x for x in messages[count:]]
    return [joined(messages[:count]), *later] if count else later


def _no_system_turn(messages: list[Message]) -> list[Message]:
    first, *rest = _one_system_turn(messages)
    if first.role != "system":
        return [first, *rest]
    has_user = bool(rest) and rest[0].role == "user"
    return [joined([replace(first, role="user"), *rest[:has_user]]), *rest[has_user:]]


def _no_empty_answers(messages: list[Message]) -> list[Message]:
    kept = [x for x in messages[:-1] if x.role != "assistant" or x.content or x.tool_calls]
    return kept + messages[-1:]


def _alternating(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for role, group in groupby(messages, lambda each: each.role):
        run = list(group)
        merged += [joined(run)] if role in ("user", "assistant") else run
    return merged


def _user_first(messages: list[Message]) -> list[Message]:
    count = next((i for i, each in enumerate(messages) if each.role != "system"), len(messages))
    is_user = count < len(messages) and messages[count].role == "user"
    return messages if is_user else [*messages[:count], Message("user"), *messages[count:]]


def _answer_after_results(messages: list[Message]) -> list[Message]:
    filled: list[Message] = []
    for message in messages:
        if filled and filled[-1].role == "tool" and message.role == "user":
            filled.append(Message("assistant", "OK."))
        filled.append(message)
    return filled


# The words that a template must show all begin so.
PROBE_WORD = "probe_"
PROBE_CALL = ToolCall("a00000001", "probe_tool", '{"probe_key": "probe_value"}')


def _probe(roles: str) -> list[Message]:
    return [Message(role, f"probe_{i}") for i, role in enumerate(roles.split())]


def _calling(*calls: ToolCall, **fields: str) -> list[Message]:
    results = [Message("tool", f"probe_{call.id[-1]}_result", "", (), call.id) for call in calls]
    turn = replace(Message("assistant", tool_calls=calls), **fields)
    return [*_probe("user"), turn, *results]


CALL_PROBE = _calling(PROBE_CALL)
_SECOND_CALL = ToolCall("a00000002", "probe_tool", '{"probe_key": "probe_second"}')

# Each list is in the order of use, since one rewrite can leave work for a later one.
CALL_REWRITES = [
    Rewrite(_no_stray_results, [*_probe("user"), CALL_PROBE[-1]]),
    Rewrite(_no_stray_results, [*_probe("user assistant"), CALL_PROBE[-1]]),
    Rewrite(_short_ids, _calling(ToolCall("call_1", PROBE_CALL.name, PROBE_CALL.arguments))),
    Rewrite(_one_call_a_turn, _calling(PROBE_CALL, _SECOND_CALL)),
    Rewrite(_no_content_beside_reasoning, _calling(PROBE_CALL, content="a", reasoning="b")),
]
TURN_REWRITES = [
    Rewrite(_one_system_turn, _probe("system system user assistant system user")),
    Rewrite(_one_system_turn, [*CALL_PROBE, Message("system", "probe_later")]),
    Rewrite(_no_system_turn, _probe("system user")),
    Rewrite(_no_empty_answers, [*_probe("user"), Message("assistant"), Message("user", "b")]),
    Rewrite(_user_first, _probe("system")),
    Rewrite(_user_first, _probe("assistant user")),
    Rewrite(_alternating, _probe("user user assistant assistant user")),
    Rewrite(_answer_after_results, [*CALL_PROBE, Message("user", "probe_later")]),
]
