"""A model's chat template: what it can render, and which formats its model writes."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from despina.errors import InvalidRequest
from despina.protocol.settings import ReasoningParser, ToolCallParser
from despina.text.chat import formats, rewrites
from despina.text.chat.conversation import IMAGE, Message, arguments_of, as_json
from despina.text.chat.formats import CallFormat, ReasoningFormat
from despina.text.chat.rewrites import CALL_PROBE, PROBE_CALL
from despina.text.chat.tools import Tool

_INSTRUCTIONS = "You can call these tools:\n{tools}\n\nTo call one, answer in this form:\n{call}"
_EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
_AROUND_IMAGES = re.compile(f"({IMAGE})")
_PROBE_WORDS = re.compile(rewrites.PROBE_WORD + r"\w+")
_PROBE_SCHEMA = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "a"}},
    "required": ["probe_key"],
}
_PROBE_TOOL = Tool(PROBE_CALL.name, "probe_description", _PROBE_SCHEMA)
_QUESTION = CALL_PROBE[:1]


class ChatTemplate:
    """Learns what it needs to know by rendering probes, which takes some tens of milliseconds."""

    def __init__(
        self,
        apply: Callable[..., str],  # `apply_chat_template`, bound to this template's source.
        source: str,
        added_tokens: Collection[str],
        tool_call_parser: ToolCallParser | None = None,
        reasoning_parser: ReasoningParser | None = None,
    ) -> None:
        self._apply, self._arguments_as_text, self._text_as_parts = apply, False, False
        self._text_as_parts = not self._shows(_QUESTION)
        self._text_as_parts &= self._shows(_QUESTION)  # If that helps.
        if not self._shows(CALL_PROBE):
            self._arguments_as_text = True
        shown = self._try(CALL_PROBE, [_PROBE_TOOL]) if self._shows(CALL_PROBE) else ""
        listed = self._try(_QUESTION, [_PROBE_TOOL])
        named = formats.CALL_FORMATS[tool_call_parser] if tool_call_parser else ()
        recognised = _call_format(shown, named)
        # A template whose calls are in no known format is not given any, nor the tools.
        self._renders_calls = recognised is not None
        self.call_format = recognised or (named[0] if named else formats.HERMES)
        is_taught = recognised or (not shown and (named or "<tool_call>" in listed))
        self._lists_tools = bool(is_taught) and "probe_description" in listed
        self._needs_whole_tools = not self._try(_QUESTION, [Tool(PROBE_CALL.name)])
        self.reasoning_format = (
            formats.REASONING_FORMATS[reasoning_parser]
            if reasoning_parser
            else _reasoning_format(source, added_tokens)
        )
        if self.call_format == formats.HARMONY:
            self.reasoning_format = formats.HARMONY_ANALYSIS

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any]
    ) -> str:
        """The prompt, special tokens included. It may block for long, so call it in a thread."""
        if not messages:
            raise InvalidRequest("is empty. Send at least one message.", param="messages")
        if (effort := variables.get("reasoning_effort")) in _EFFORTS:
            variables = {**variables, "reasoning_effort": self._nearest_effort(effort)}
        paired = rewrites.with_paired_ids(list(messages))
        if tools and self._lists_tools:
            try:
                return self._render(self._rewritten(paired), self._completed(tools), variables)
            except InvalidRequest:
                pass  # Those that spell schemas in a syntax of their own fail on unusual ones.
        if tools:
            paired = rewrites.with_instructions(paired, self._instructions(tools))
        return self._render(self._rewritten(paired), (), variables)

    def images_of(self, messages: Sequence[Message]) -> list[Any]:
        """In the order in which `render` places them."""
        if not any(each.images for each in messages):
            return []
        rewritten = self._rewritten(rewrites.with_paired_ids(list(messages)))
        return [image for each in rewritten for image in each.images]

    @cached_property
    def _rewrites(self) -> list[Callable[[list[Message]], list[Message]]]:
        known = rewrites.CALL_REWRITES * self._renders_calls + rewrites.TURN_REWRITES
        needed = [each.apply for each in known if not self._shows(self._with_calls(each.probe))]
        return list(dict.fromkeys(needed))

    @cached_property
    def _efforts(self) -> list[str]:
        return [each for each in _EFFORTS if self._try(_QUESTION, (), reasoning_effort=each)]

    def _nearest_effort(self, wanted: str) -> str:
        """Agents send the same levels to every model, and a template may know only two of them."""
        known = [each for each in reversed(self._efforts) if each != "none" or wanted == "none"]
        place = _EFFORTS.index(wanted)
        return min(known, key=lambda each: abs(_EFFORTS.index(each) - place), default=wanted)

    def _with_calls(self, messages: list[Message]) -> list[Message]:
        if self._renders_calls:
            return messages
        return rewrites.with_calls_as_text(messages, self.call_format)

    def _rewritten(self, messages: list[Message]) -> list[Message]:
        messages = self._with_calls(messages)
        for rewrite in self._rewrites:
            messages = rewrite(messages)
        return messages

    def _completed(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        if not self._needs_whole_tools:
            return tools
        return [replace(x, description=x.description or "", parameters=x.schema) for x in tools]

    def _instructions(self, tools: Sequence[Tool]) -> str:
        listed = "\n".join(as_json(each.for_template()["function"]) for each in tools)
        call = formats.write_calls(self.call_format, [("tool_name", {"argument": "value"})])
        return _INSTRUCTIONS.format(tools=listed, call=call)

    def _shows(self, probe: Sequence[Message]) -> bool:
        """Whether it renders the probe with none of its words left out."""
        texts = [x for each in probe for x in (each.content, *map(str, each.tool_calls))]
        has_calls = any(each.tool_calls or each.role == "tool" for each in probe)
        rendered = self._try(probe, [_PROBE_TOOL] * has_calls) or self._try(probe, [_PROBE_TOOL])
        return bool(rendered) and all(x in rendered for x in _PROBE_WORDS.findall(" ".join(texts)))

    def _try(self, probe: Sequence[Message], tools: Sequence[Tool], **variables: str) -> str:
        try:
            paired = rewrites.with_paired_ids(list(probe))
            return self._render(paired, tools, {"add_generation_prompt": True, **variables})
        except InvalidRequest:
            return ""

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any]
    ) -> str:
        plain, listed = list(map(self._plain, messages)), [x.for_template() for x in tools]
        try:
            return self._apply(plain, tools=listed or None, tokenize=False, **variables)
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequest(
                f"were refused by the model's chat template: {str(error)[:1000]}", param="messages"
            ) from error

    def _plain(self, message: Message) -> dict[str, Any]:
        plain = {**message.other_keys, "role": message.role, "content": message.content}
        if message.images or self._text_as_parts:
            plain["content"] = [
                {"type": "image"} if each == IMAGE else {"type": "text", "text": each}
                for each in _AROUND_IMAGES.split(message.content)
                if each or not message.content
            ]
        if message.reasoning:  # Templates know it by three names.
            plain |= dict.fromkeys(
                ["reasoning_content", "reasoning", "thinking"], message.reasoning
            )
        if message.tool_call_id:
            plain["tool_call_id"] = message.tool_call_id
        for call in message.tool_calls:
            arguments = arguments_of(call)
            written = as_json(arguments) if self._arguments_as_text else arguments
            function = {"name": call.name, "arguments": written}
            calls = plain.setdefault("tool_calls", [])
            calls.append({"id": call.id, "type": "function", "function": function})
        return plain


def _call_format(rendered: str, among: Sequence[CallFormat]) -> CallFormat | None:
    """The one that begins the probe's call as the template does, or else does but for spaces."""
    if "to=functions." + PROBE_CALL.name in rendered:  # A header's words come in either order.
        return formats.HARMONY if formats.HARMONY in (among or [formats.HARMONY]) else None
    known = among or [each for family in formats.CALL_FORMATS.values() for each in family]
    for ignored in "(?!)", r"\s":
        for form in known:
            written = formats.write_calls(form, [(PROBE_CALL.name, arguments_of(PROBE_CALL))])
            start = written.partition("probe_value")[0]
            shown = rendered.replace(form.call_id + PROBE_CALL.id, "")
            if re.sub(ignored, "", start) in re.sub(ignored, "", shown):
                return form
    return None


def _reasoning_format(source: str, added_tokens: Collection[str]) -> ReasoningFormat | None:
    for form in filter(None, formats.REASONING_FORMATS.values()):
        is_in_vocabulary = form.open in added_tokens and form.close in added_tokens
        if is_in_vocabulary or (form.open in source and form.close in source):
            return form
    return None
