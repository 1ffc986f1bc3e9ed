"""Reading text that arrives in pieces as if it were all there.

A method that needs more text yields, so a parser is plain sequential code that calls them with
`yield from`. Nothing is read twice but for the start of a marker, which keeps parsing linear.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from despina.text.chat.formats import Markup

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class _Markers:
    def __init__(self, markers: Markup) -> None:
        self.starts = {marker[:size] for marker in markers for size in range(1, len(marker))}
        whole = [re.escape(marker) for marker in sorted(markers, key=len, reverse=True)]
        self.whole = re.compile("|".join(whole) or "(?!)")
        started = [rf"{re.escape(start)}\Z" for start in self.starts]
        self.started_or_whole = re.compile("|".join(started + whole) or "(?!)")


_markers = cache(_Markers)  # They all come from the formats, so there are few.


class Scanner:
    def __init__(self) -> None:
        self.has_ended = False
        self.is_cut = False  # It has ended, and not because the model was done.
        # A method wanted more text than the cut left. Unlike `is_cut`, which is known early if
        # the text comes in one piece, this does not depend on how it arrives.
        self.ran_out = False
        self.position = 0  # The characters taken so far.
        self.recorded: list[str] | None = None  # If a list, it gains all that is taken.
        self._text, self._at = "", 0
        self._passing: tuple[re.Pattern[str], Sink] | None = None  # What `until` is waiting with.

    def feed(self, text: str) -> bool:
        """Whether the parser must run. Most text goes straight to where `until` passes it."""
        if (passing := self._passing) and text and not (self.has_ended or passing[0].search(text)):
            self.position += len(text)
            passing[1](text)
            return False
        self._text, self._at, self._passing = self._text[self._at :] + text, 0, None
        return True

    def take(self, size: int) -> str:
        text = self._text[self._at : self._at + size]
        self._at += size
        self.position += size
        if self.recorded is not None:
            self.recorded.append(text)
        return text

    def until(self, markers: Markup, sink: Sink, *, in_markup: bool = True) -> Reading[str]:
        """Pass text on up to a marker, which is returned and not taken. At the end, gives "".

        A marker that was cut off is dropped if `in_markup`, and is otherwise text like any other.
        """
        known = _markers(markers)
        while True:
            is_final = self.has_ended and not (in_markup and self.is_cut)
            pattern = known.whole if is_final else known.started_or_whole
            found = pattern.search(self._text, self._at)
            if size := (found.start() if found else len(self._text)) - self._at:
                sink(self.take(size))
            if found and self._is_settled(found, known, markers):
                return found[0]
            if self.has_ended:
                self.take(len(self._text) - self._at)
                self.ran_out = self.is_cut
                return ""
            if not found and self.recorded is None:
                self._passing = pattern, sink
            yield

    def peek(self, markers: Markup) -> Reading[str]:
        """The marker that comes next, or ""."""
        known = _markers(markers)
        while not self.has_ended and self._text[self._at : self._at + 1] == "":
            yield
        while True:
            pattern = known.whole if self.has_ended else known.started_or_whole
            found = pattern.match(self._text, self._at)
            if not found or self._is_settled(found, known, markers):
                return found[0] if found else ""
            yield

    def accept(self, *markers: str) -> Reading[str]:
        """`peek`, and take it. A marker that was cut off is dropped."""
        found = yield from self.peek(markers)
        if not found and self.is_cut:
            rest = self._text[self._at : self._at + max(map(len, markers), default=0) + 1]
            if not rest or rest in _markers(markers).starts:
                self.take(len(rest))
                self.ran_out = True
        return self.take(len(found))

    def span(self, characters: re.Pattern[str] = _SPACE) -> Reading[str]:
        """Take a run of those characters, by default white space."""
        pieces = []
        while True:
            found = characters.match(self._text, self._at)
            pieces.append(self.take(len(found[0]) if found else 0))
            if self.has_ended or self._at < len(self._text):
                self.ran_out |= self.is_cut and self._at == len(self._text)
                return "".join(pieces)
            yield

    def expect(self, markup: Markup) -> Reading[bool]:
        """Take the pieces in order. White space at its end is taken only as it is given."""
        for index, piece in enumerate(markup, 1):
            if not piece.isspace():
                yield from self.span()
                if not (yield from self.accept(piece)):
                    return False
            elif index == len(markup):
                yield from self.accept(piece)
        return True

    def skip(self, markers: Markup) -> Reading[str]:
        """Take any of the markers, in any order. Gives the white space that came last."""
        space = yield from self.span()
        while (yield from self.accept(*markers)):
            space = yield from self.span()
        return space

    def _is_settled(self, found: re.Match[str], known: _Markers, markers: Markup) -> bool:
        """Whether it is a whole marker, which no further text can turn into a longer one."""
        if found.end() < len(self._text) or found[0] not in known.starts:
            return True
        return self.has_ended and found[0] in markers
