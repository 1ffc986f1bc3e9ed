"""The parser of chat replies, for every format."""

import re

import msgspec

from despina.text.chat.conversation import ToolCall, new_call_id
from despina.text.chat.events import CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from despina.text.chat.formats import (
    Envelope,
    Quoted,
    ReplyFormat,
    Tags,
    visible,
)
from despina.text.chat.parsing.arguments import read_json, read_quoted, read_tags
from despina.text.chat.parsing.scanner import Reading, Scanner, Sink
from despina.text.chat.tools import NAME_CHARS, Tools

_NAME = re.compile(NAME_CHARS + "*")
_RECIPIENT = re.compile(rf"to=(?:functions\.)?({NAME_CHARS}+)")
_ARGUMENT_KEYS = ("arguments", "parameters")
_HEADER_END, _MESSAGE_ENDS = "<|message|>", ("<|end|>", "<|call|>", "<|return|>")


class ReplyParser:
    """How the text is cut on arrival does not change what the events add up to.

    A call starts once it names one of the tools. What looks like one and does not stays content.
    """

    def __init__(self, form: ReplyFormat) -> None:
        self.is_reasoning = self.has_reasoned = self.has_whole_call = False
        self._form, self._calls, self._tools = form, form.calls, form.tools
        self._scanner, self._events = Scanner(), list[Event]()
        self._openers = visible(form.calls.open, form.calls.before) if form.tools else ()
        # White space before markup is dropped, so it waits here for what comes next.
        self._space: list[str] = []
        self._trims = False  # Whether the part that is being read has yet to show a character.
        self._has_content = False
        self._num_calls, self._is_wanted = 0, True  # Later calls are dropped unless parallel.
        self._call: tuple[str, str] | None = None  # The id and name of the one under way.
        self._arguments: list[str] = []
        self._num_sent = 0  # Of those pieces.
        has_channels = form.reasoning and form.reasoning.has_channels
        self._steps = self._read_messages() if has_channels else self._read_reply()

    def add(self, text: str) -> list[Event]:
        if self._scanner.feed(text):
            next(self._steps, None)
        if self._call:
            self._send_arguments()
        events, self._events = self._events, []
        return events

    def finish(self, text: str, *, is_cut: bool) -> list[Event]:
        """`add` for the last of the text. It is cut if a limit ended it, and not the model."""
        self._scanner.has_ended, self._scanner.is_cut = True, is_cut
        return self.add(text)

    def _read_reply(self) -> Reading[None]:
        scanner, form, tools = self._scanner, self._form, self._tools
        if form.reasoning and form.opening == "free":
            space = yield from scanner.span()
            if (yield from scanner.peek((form.reasoning.open,))):
                scanner.take(len(form.reasoning.open))
                yield from self._read_reasoning(form.reasoning.close)
            else:
                self._write_content(space)
        elif form.reasoning and form.opening == "reasoning":
            yield from self._read_reasoning(form.reasoning.close)
        if tools and self._calls.bare:
            self._write_content((yield from scanner.span()))
            if (yield from scanner.peek(("{",))):
                yield from self._read_calls(tools)
        triggers = tuple(each for each in self._openers if each[0] in "<[" and len(each) > 1)
        is_forced = bool(tools and tools.required)
        while (yield from scanner.until(triggers, self._write_content, in_markup=is_forced)):
            assert tools
            yield from self._read_calls(tools)
        if self._space and not self._num_calls:
            self._events.append(Text("".join(self._space), scanner.position))

    def _read_reasoning(self, close: str) -> Reading[None]:
        scanner, markers = self._scanner, (close, *self._openers[:1])
        self.is_reasoning = self.has_reasoned = self._trims = True
        found = yield from scanner.until(markers, self._write_reasoning, in_markup=False)
        if found and found != close:
            # Only the end will tell a call that was mused on from one that the model meant.
            pieces: list[str] = []
            found = yield from scanner.until((close,), pieces.append, in_markup=False)
            if found or scanner.ran_out or not self._recover_calls("".join(pieces)):
                self._write_reasoning("".join(pieces))
        scanner.take(len(found))
        self.is_reasoning, self._trims, self._space = False, True, []

    def _recover_calls(self, text: str) -> bool:
        parser = ReplyParser(msgspec.structs.replace(self._form, reasoning=None))
        events = parser.finish(text, is_cut=False)
        ends = [each for each in events if isinstance(each, CallEnd)]
        if not (ends and all(each.is_whole for each in ends)):
            return False
        self._events += (Reasoning(x.text) if isinstance(x, Text) else x for x in events)
        self.has_whole_call = True
        return True

    def _read_messages(self) -> Reading[None]:
        """Harmony. The prompt ends within the first header, unless it continues an answer."""
        scanner, header = self._scanner, ["final"] * (self._form.opening == "answer")
        while header or (yield from scanner.until((_HEADER_END,), header.append)):
            yield from scanner.accept(_HEADER_END)
            words, header = "".join(header), []
            recipient, sink = _RECIPIENT.search(words), self._write_content
            if recipient and self._tools and recipient[1] in self._tools.allowed:
                self._start_call(recipient[1])
                yield from scanner.span()
                self._end_call((yield from read_json(scanner, self._arguments.append)))
                sink = _discard
            elif recipient or "analysis" in words:
                self.is_reasoning = self.has_reasoned = self._trims = True
                sink = self._write_reasoning
            scanner.take(len((yield from scanner.until(_MESSAGE_ENDS, sink))))
            if sink == self._write_content and self._space:
                self._events.append(Text("".join(self._space), scanner.position))
            self.is_reasoning, self._trims, self._space = False, False, []
        if not scanner.ran_out and "<|" not in (words := "".join(header)):  # It wrote no header.
            self._write_content(words)

    def _read_calls(self, tools: Tools) -> Reading[None]:
        """Up to where the content may go on."""
        scanner, form = self._scanner, self._calls
        is_envelope = isinstance(form.arguments, Envelope)
        while True:
            recorded = scanner.recorded = []
            yield from scanner.skip(self._openers)
            is_call = yield from (self._read_envelope if is_envelope else self._read_call)(tools)
            scanner.recorded = None
            if not is_call:
                text = "".join(recorded)
                may_be_content = form.bare and text.startswith("{") and not tools.required
                if may_be_content or not scanner.ran_out:
                    self._write_content(text)
                return
            space = yield from scanner.skip(visible(form.after, form.between, form.close))
            self._space = [space] * self._has_content
            if not (is_envelope and (yield from scanner.peek(("{",)))):
                return

    def _read_call(self, tools: Tools) -> Reading[bool]:
        scanner, form, sink = self._scanner, self._calls, self._arguments.append
        name = yield from scanner.span(_NAME)
        if name not in tools.allowed or scanner.ran_out:
            return False
        self._start_call(name)
        if form.call_id and (yield from scanner.accept(form.call_id)):
            yield from scanner.span(_NAME)
        yield from scanner.skip(visible(form.after_name))
        match form.arguments:
            case Tags() as tags:
                is_whole = yield from read_tags(scanner, sink, tags, tools.allowed[name].schema)
            case Quoted(quote):
                is_whole = yield from read_quoted(scanner, sink, quote, visible(form.after))
            case _:
                is_whole = yield from self._read_json_arguments(sink)
        self._end_call(is_whole)
        return True

    def _read_envelope(self, tools: Tools) -> Reading[bool]:
        """Its members may come in any order, and the arguments may be missing."""
        scanner, name, is_whole = self._scanner, "", None
        early: list[str] = []  # Arguments that came before the name.
        if not (yield from scanner.accept("{")):
            return False
        while key := (yield from self._read_string()):
            if not (self._call or key in ("name", "id", "type", *_ARGUMENT_KEYS)):
                return False
            yield from scanner.skip((":",))
            if key == "name" and not name:
                if (name := (yield from self._read_string())) not in tools.allowed:
                    return False
            elif key in _ARGUMENT_KEYS and is_whole is None:
                if name:
                    self._start_call(name)
                sink = self._arguments.append if name else early.append
                is_whole = yield from self._read_json_arguments(sink)
            else:
                yield from read_json(scanner, _discard)
            yield from scanner.skip((",",))
        is_closed = yield from scanner.accept("}")
        if not self._call:
            if not (name and (is_closed or scanner.ran_out)):
                return False
            self._start_call(name)
            self._arguments += early
        self._end_call(bool(is_closed) if is_whole is None else is_whole)
        return True

    def _read_json_arguments(self, sink: Sink) -> Reading[bool]:
        """Some models write them as a string that holds the JSON, or as null."""
        if (yield from self._scanner.peek(("{", '"'))) == "{":
            return (yield from read_json(self._scanner, sink))
        sink((yield from self._read_string()))
        yield from self._scanner.accept("null")
        return not self._scanner.ran_out

    def _read_string(self) -> Reading[str]:
        """A JSON string's value, or "" if none comes next."""
        yield from self._scanner.span()
        pieces: list[str] = []
        if (yield from self._scanner.peek(('"',))):
            yield from read_json(self._scanner, pieces.append)
        try:
            return msgspec.json.decode("".join(pieces), type=str)
        except msgspec.DecodeError:
            return ""

    def _start_call(self, name: str) -> None:
        self._call, self._scanner.recorded = (new_call_id(), name), None
        self._space, self._trims = [], not self._has_content
        if self._is_wanted:
            self._events.append(CallStart(self._num_calls, *self._call))

    def _send_arguments(self) -> None:
        text, self._num_sent = "".join(self._arguments[self._num_sent :]), len(self._arguments)
        if text and self._is_wanted:
            self._events.append(CallArguments(self._num_calls, text))

    def _end_call(self, is_whole: bool) -> None:
        assert self._call
        if not (any(self._arguments) or (self._scanner.ran_out and not is_whole)):
            self._arguments.append("{}")
        self._send_arguments()
        if self._is_wanted:
            self._events.append(CallEnd(ToolCall(*self._call, "".join(self._arguments)), is_whole))
        self._arguments.clear()
        self.has_whole_call |= is_whole or not self._scanner.ran_out
        self._call, self._num_sent, self._num_calls = None, 0, self._num_calls + 1
        self._is_wanted = bool(self._tools and self._tools.parallel)

    def _write_reasoning(self, text: str) -> None:
        if self._space or self._trims or text[-1:].isspace():
            text = self._without_edges(text)
        if text:
            self._events.append(Reasoning(text))

    def _write_content(self, text: str) -> None:
        end = self._scanner.position
        if self._space or self._trims or text[-1:].isspace():
            text = self._without_edges(text)
            end -= len(self._space[0]) if self._space else 0
        if text:
            self._has_content = True
            self._events.append(Text(text, end))

    def _without_edges(self, text: str) -> str:
        if self._trims:
            text = text.lstrip()
            self._trims = not text
        if not (shown := text.rstrip()):
            self._space += [text] * bool(text)
            return ""
        earlier, later = "".join(self._space), text[len(shown) :]
        self._space = [later] * bool(later)
        return earlier + shown


def _discard(text: str) -> None:
    pass
