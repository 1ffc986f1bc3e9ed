"""Dividing a chat reply, as it arrives, into its reasoning, its content and its tool calls."""

import json
import re
import secrets
import string
from dataclasses import dataclass

from despina.text.chat.tools import CallFormat, Tools

THINK, END_OF_THINK = "<think>", "</think>"

_BETWEEN_CALLS = re.compile(r"(?:\s|</?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|[;,\[\]])*")
_NAME_FIRST = re.compile(r"([\w.:/-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # A JSON object.


@dataclass(slots=True)
class Parts:
    reasoning: str
    content: str
    tool_calls: list[ToolCall]


class ReplyReader:
    """How the text is cut on arrival does not change the parts.

    A call is given once it is whole. What looks like one and is not stays content.
    """

    def __init__(
        self, form: CallFormat, tools: Tools | None, *, may_think: bool, is_thinking: bool
    ) -> None:
        self._form, self._tools, self.num_calls = form, tools, 0
        self._held, self._is_first = "", True  # The first of the reasoning, or of the content.
        self._read = (
            self._reasoning if is_thinking else self._opening if may_think else self._content
        )

    def add(self, text: str, *, last: bool) -> Parts:
        self._held += text
        parts = Parts("", "", [])
        while self._read(parts, last):
            pass
        return parts

    def _opening(self, parts: Parts, last: bool) -> bool:
        """Each such method says whether another now takes over."""
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._read = start.removeprefix(THINK), self._reasoning
        elif last or not THINK.startswith(start):
            self._read = self._content
        return self._read != self._opening

    def _reasoning(self, parts: Parts, last: bool) -> bool:
        self._held = self._held.lstrip() if self._is_first else self._held
        text, found = self._take_before(END_OF_THINK, last)
        parts.reasoning += text
        self._is_first &= not text
        if found:
            self._held, self._read = self._held.lstrip().removeprefix(END_OF_THINK), self._gap
        return found

    def _gap(self, parts: Parts, last: bool) -> bool:
        if held := self._held.lstrip():
            self._is_first, self._read = True, self._content
        self._held = held
        return bool(held)

    def _content(self, parts: Parts, last: bool) -> bool:
        if not self._tools:
            parts.content, self._held = parts.content + self._held, ""
            return False
        found = self._is_first and self._form.bare and self._held.lstrip().startswith("{")
        if not found:
            text, found = self._take_before(self._form.marker, last)
            parts.content += text
            self._is_first &= not text
        if found:
            self._read = self._calls
        return found

    def _calls(self, parts: Parts, last: bool) -> bool:
        assert self._tools
        while "}" in self._held and (call := self._next_call(self._tools)):
            if self._tools.parallel or not self.num_calls:
                parts.tool_calls.append(call)
                self.num_calls += 1
        if last:
            parts.content += self._held[self._past_markers() if self.num_calls else 0 :]
        return False

    def _next_call(self, tools: Tools) -> ToolCall | None:
        start = self._past_markers()
        named = _NAME_FIRST.match(self._held, start)
        try:
            value, end = _DECODER.raw_decode(self._held, named.end() if named else start)
        except (ValueError, RecursionError):
            return None
        if not isinstance(call := {"name": named[1], "arguments": value} if named else value, dict):
            return None
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if not (isinstance(name, str) and name in tools.schemas and isinstance(arguments, dict)):
            return None
        self._held = self._held[end:]
        # Mistral's templates refuse any id but nine letters or digits.
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        text = json.dumps(arguments, ensure_ascii=False)
        return ToolCall(call_id, name, text.encode(errors="backslashreplace").decode())

    def _past_markers(self) -> int:
        skipped = _BETWEEN_CALLS.match(self._held)
        return skipped.end() if skipped else 0

    def _take_before(self, marker: str, last: bool) -> tuple[str, bool]:
        """The text that surely precedes the marker and the space before it, and if it is there."""
        held, end = self._held, self._held.find(marker)
        if not (found := end >= 0):
            starts = range(max(len(held) - len(marker), 0), len(held) + 1)
            end = len(held) if last else next(at for at in starts if marker.startswith(held[at:]))
        text = held if last and not found else held[:end].rstrip()
        self._held = held[len(text) :]
        return text, found
