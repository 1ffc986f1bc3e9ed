"""Which of a chat reply's tokens have their log-probabilities reported."""

from collections import deque
from collections.abc import Sequence

from despina.protocol.generation import Logprob
from despina.text.chat.events import Event, Text
from despina.text.detokenizer import Detokenizer


class ContentLogprobs:
    """Picks the tokens that spell the content: no markup, reasoning, call, stop or end token.

    A token waits until its text has been given out, since that may yet turn out to be markup.
    """

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer, self._length = detokenizer, 0
        self._waiting = deque[tuple[int, int, int, Logprob]]()  # First and last character, and id.

    def add(
        self, token_ids: Sequence[int], logprobs: Sequence[Logprob], events: Sequence[Event]
    ) -> list[tuple[int, Logprob]]:
        for token_id, logprob in zip(token_ids, logprobs, strict=False):
            if self._detokenizer.shows(token_id):
                first = self._length
                self._length += len(self._detokenizer.add((token_id,)))
                # A part of a character belongs to the character that it begins.
                self._waiting.append((first, max(first, self._length - 1), token_id, logprob))
        picked = []
        for text in (each for each in events if isinstance(each, Text)):
            while self._waiting and self._waiting[0][0] < text.end:
                _, last, token_id, logprob = self._waiting.popleft()
                if last >= text.end - len(text.text):
                    picked.append((token_id, logprob))
        return picked
