"""Finding stop strings in text that arrives in pieces."""

import re
from collections.abc import Sequence

from despina.errors import InvalidRequest
from despina.text.detokenizer import Vocabulary

MAX_STOP_STRINGS = 256
MAX_STOP_CHARS = 1024

_SURROGATES = range(0xD800, 0xE000)


class StopStrings:
    """One request's stop strings.

    A special token that is skipped in the text can still be a stop string, or part of one. While
    it is matched, a marker stands in its place: a lone surrogate, which no decoded text holds.
    """

    def __init__(self, stops: Sequence[str], skipped: Vocabulary | None) -> None:
        if len(stops) > MAX_STOP_STRINGS:
            raise InvalidRequest(
                f"holds {len(stops)} strings; the limit is {MAX_STOP_STRINGS}.", param="stop"
            )
        if (longest := max(map(len, stops))) > MAX_STOP_CHARS:
            raise InvalidRequest(
                f"holds a string of {longest} characters; the limit is {MAX_STOP_CHARS}.",
                param="stop",
            )
        self.markers: dict[int, str] = {}  # By token id.
        self._forms = {stop: stop for stop in stops}  # What to look for, and whose form it is.
        if skipped is not None:

            def mark(special: re.Match[str]) -> str:
                unused = chr(_SURROGATES[len(self.markers) % len(_SURROGATES)])
                return self.markers.setdefault(skipped.special_ids[special[0]], unused)

            self._forms |= {skipped.special_pattern.sub(mark, stop): stop for stop in stops}
        self._unmark = dict.fromkeys(map(ord, self.markers.values()))
        self._by_initial: dict[str, list[str]] = {}
        for form in self._forms:
            self._by_initial.setdefault(form[0], []).append(form)

    def find(self, text: str) -> tuple[int, int, str] | None:
        """The start, the end and the stop string of the match that ends first."""
        found = [
            (start + len(form), start, stop)
            for form, stop in self._forms.items()
            if (start := text.find(form)) >= 0
        ]
        if not found:
            return None
        end, start, stop = min(found)
        return start, end, stop

    def safe_length(self, text: str) -> int:
        """How much of `text` cannot be part of a match that later text completes."""
        for start, char in enumerate(text):
            for form in self._by_initial.get(char, ()):
                if len(form) > len(text) - start and form.startswith(text[start:]):
                    return start
        return len(text)

    def unmarked(self, text: str) -> str:
        return text.translate(self._unmark) if self._unmark else text
