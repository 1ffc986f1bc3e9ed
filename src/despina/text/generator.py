"""A token generator whose deltas also carry text, and that ends at stop strings."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import msgspec

from despina.errors import InvalidRequest
from despina.protocol.attachments import Adapter
from despina.protocol.generation import (
    FinishReason,
    GenerateRequest,
    Generation,
    Logprob,
    Measures,
    Ticket,
    TokenDelta,
    TokenGenerator,
)
from despina.text.chat.conversation import ToolCall, no_images
from despina.text.chat.events import CallEnd, Event, Reasoning, Text
from despina.text.chat.formats import PLAIN_REPLY, ReplyFormat
from despina.text.chat.parsing.logprobs import ContentLogprobs
from despina.text.chat.parsing.parser import ReplyParser
from despina.text.defaults import Defaults
from despina.text.detokenizer import Detokenizer
from despina.text.stops import StopStrings
from despina.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from despina.text.media.images import ImageReader
    from despina.text.speech.transcriber import Transcriber

MAX_BAD_WORDS = 4096
MAX_BAD_WORD_CHARS = 65536


class TextOptions(msgspec.Struct, frozen=True, kw_only=True):
    # Matched in the output alone, once it has `min_tokens` tokens. Empty strings mean nothing.
    stop: Sequence[str] = ()
    include_stop: bool = False  # Keep the stop string in the text.
    include_end: bool = False  # Keep the end token in the text.
    skip_special_tokens: bool = True
    reply_format: ReplyFormat | None = None  # Of a chat reply that may hold more than content.
    content_logprobs: bool = False


class TextDelta(msgspec.Struct, gc=False):
    """A `TokenDelta` with text, and with nothing past the token that completed a stop string.

    `text` holds whole characters that cannot turn out to be a stop string, so it may be empty.
    """

    sample: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None  # "stop" for a stop string, too.
    stop_reason: str | int | None = None  # The stop string, or an end token that is not an EOS.
    ticket: Ticket | None = None
    measures: Measures | None = None
    cached_tokens: int = 0  # Of the prompt.
    # In a chat, `text` is the content alone. If there is more, this holds all of it, in order.
    chat_events: Sequence[Event] = ()
    content_logprobs: list[tuple[int, Logprob]] | None = None  # With each one's token id.
    # On a sample's last delta:
    reasoning_tokens: int = 0
    has_whole_call: bool = False

    @property
    def events(self) -> Sequence[Event]:
        return self.chat_events or ([Text(self.text)] if self.text else ())

    @property
    def reasoning(self) -> str:
        return "".join(each.text for each in self.chat_events if isinstance(each, Reasoning))

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Those that have ended."""
        return [each.call for each in self.chat_events if isinstance(each, CallEnd)]


class TextGenerator:
    def __init__(
        self, tokenizer: Tokenizer, tokens: TokenGenerator, defaults: Defaults | None = None
    ) -> None:
        self.defaults = defaults or Defaults()
        self.tokenizer = tokenizer
        self.tokens = tokens
        self.adapters: dict[str, Adapter] = {}
        self.images: ImageReader | None = None
        self.speech: Transcriber | None = None
        self.has_had_adapters = False
        self.checkpoint_names: set[str] = set()  # Its path or hub name, which clients may send.

    @property
    def eos_token_ids(self) -> list[int]:
        """Those of the checkpoint's EOS tokens that the model can produce."""
        vocab_size = self.tokens.info.vocab_size
        return [token for token in self.tokenizer.eos_token_ids if token < vocab_size]

    async def encode(
        self, text: str, images: Sequence[Any] = (), *, add_special_tokens: bool = True
    ) -> list[int]:
        """Tokenise a prompt, giving up early on one that is far too long."""
        longest = self.tokens.info.max_seq_len
        if not images:
            return await self.tokenizer.encode(
                text, add_special_tokens=add_special_tokens, max_seq_len=longest
            )
        if not self.images:
            raise no_images()
        return await self.images.prompt(text, images, add_special_tokens, longest)

    async def encode_bad_words(self, words: Sequence[str]) -> list[list[int]]:
        """`Sampling.bad_sequences` for the words, with and without a space before them."""
        if len(words) > MAX_BAD_WORDS or sum(map(len, words)) > MAX_BAD_WORD_CHARS:
            raise InvalidRequest(
                f"may hold up to {MAX_BAD_WORDS} words, of {MAX_BAD_WORD_CHARS} characters in all.",
                param="bad_words",
            )
        spaced = [f" {word}" for word in words if word and not word[0].isspace()]
        sequences = []
        for form in dict.fromkeys([*words, *spaced]):
            await asyncio.sleep(0)  # A long list must not hold up the streams.
            if token_ids := await self.tokenizer.encode(form, add_special_tokens=False):
                sequences.append(token_ids)
        return sequences

    def generate(self, request: GenerateRequest, options: TextOptions) -> "TextGeneration":
        """Start the request at once, or raise `InvalidRequest` or `Unavailable`."""
        stops = None
        if strings := [stop for stop in options.stop if stop]:
            skipped = self.tokenizer.vocabulary if options.skip_special_tokens else None
            stops = StopStrings(strings, skipped)
        generation = self.tokens.generate(request)
        samples = [
            _Sample(self.tokenizer, request, options, stops) for _ in range(request.num_samples)
        ]
        return TextGeneration(generation, samples)


class TextGeneration:
    """A `Generation` of `TextDelta`s. A reader that leaves early must call `cancel`."""

    __slots__ = ("_generation", "_samples")

    def __init__(self, generation: Generation, samples: list["_Sample"]) -> None:
        self._generation = generation
        self._samples = samples

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TextDelta:
        tokens = await self._generation.__anext__()
        delta = self._samples[tokens.sample].advance(tokens)
        if delta.finish_reason and not tokens.finish_reason:
            self._generation.cancel(delta.sample)
        return delta

    def cancel(self, sample: int | None = None) -> None:
        self._generation.cancel(sample)


class _Sample:
    def __init__(
        self,
        tokenizer: Tokenizer,
        request: GenerateRequest,
        options: TextOptions,
        stops: StopStrings | None,
    ) -> None:
        form = options.reply_format or (PLAIN_REPLY if options.content_logprobs else None)
        markup = tokenizer.markup_tokens(form) if form else {}
        detokenizer = partial(
            Detokenizer,
            tokenizer.vocabulary,
            request.prompt,
            skip_special_tokens=options.skip_special_tokens,
            kept=frozenset(markup),
        )
        self._detokenizer = detokenizer()
        self._parser = ReplyParser(form) if form else None
        self._end_of_reasoning = (
            markup.get(form.reasoning.close) if form and form.reasoning else None
        )
        self._counts_reasoning = bool(form and form.reasoning)
        self._num_tokens = self._reasoning_tokens = 0
        self._logprobs = ContentLogprobs(detokenizer()) if options.content_logprobs else None
        self._eos_token_ids = tokenizer.eos_token_ids
        self._include_stop, self._include_end = options.include_stop, options.include_end
        self._stops = stops
        self._tokens_owed = request.sampling.min_tokens
        self._held = ""  # Text that may be the beginning of a stop string.

    def advance(self, tokens: TokenDelta) -> TextDelta:
        spoken = tokens.token_ids
        delta = TextDelta(
            tokens.sample, "", spoken, tokens.logprobs, tokens.prompt_logprobs, tokens.finish_reason
        )
        delta.ticket, delta.measures = tokens.ticket, tokens.measures
        delta.cached_tokens = tokens.cached_tokens
        if tokens.finish_reason == "end":
            if spoken[-1] not in self._eos_token_ids:
                delta.stop_reason = spoken[-1]
            if not self._include_end:
                spoken = spoken[:-1]
        if self._stops is None:
            delta.text = self._detokenizer.add(spoken)
        else:
            delta.text = self._stops.unmarked(self._text_before_stop(self._stops, spoken, delta))
        if self._parser:
            self._parse(self._parser, delta, spoken)
        return delta

    def _parse(self, parser: ReplyParser, delta: TextDelta, spoken: list[int]) -> None:
        if delta.finish_reason:
            is_cut = delta.finish_reason == "length" or isinstance(delta.stop_reason, str)
            events = parser.finish(delta.text, is_cut=is_cut)
        else:
            events = parser.add(delta.text)
        if len(events) != 1:
            delta.chat_events = events
            delta.text = "".join([each.text for each in events if isinstance(each, Text)])
        elif isinstance(only := events[0], Text):
            delta.text = only.text
        else:
            delta.chat_events, delta.text = events, ""
        if self._counts_reasoning:  # It leads the reply, so it is all the tokens up to its end.
            self._num_tokens += len(delta.token_ids)
            if not parser.is_reasoning:
                self._end_count(parser, delta)
        if self._logprobs:
            delta.content_logprobs = self._logprobs.add(spoken, delta.logprobs or (), events)
        if delta.finish_reason:
            delta.reasoning_tokens = self._reasoning_tokens
            delta.has_whole_call = parser.has_whole_call

    def _end_count(self, parser: ReplyParser, delta: TextDelta) -> None:
        self._counts_reasoning = not (parser.has_reasoned or delta.events)
        if parser.has_reasoned:
            ids, end = delta.token_ids, self._end_of_reasoning
            after = len(ids) - 1 - ids.index(end) if end is not None and end in ids else 0
            self._reasoning_tokens = self._num_tokens - after

    def _text_before_stop(self, stops: StopStrings, spoken: list[int], delta: TextDelta) -> str:
        """Go token by token, so that a match can cut `delta` at the token that completed it."""
        text = ""
        for count, token in enumerate(spoken, 1):
            window = self._held + self._detokenizer.add((token,)) + stops.markers.get(token, "")
            self._tokens_owed -= 1
            if self._tokens_owed <= 0 and (match := stops.find(window)):
                start, end, delta.stop_reason = match
                delta.finish_reason = "stop"
                delta.token_ids = delta.token_ids[:count]
                delta.logprobs = delta.logprobs and delta.logprobs[:count]
                return text + window[: end if self._include_stop else start]
            safe = stops.safe_length(window)
            text += window[:safe]
            self._held = window[safe:]
        return text + self._held if delta.finish_reason else text
