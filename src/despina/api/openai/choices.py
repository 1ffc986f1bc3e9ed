"""How a delta is written as a choice, in completions and in chat."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

import msgspec

from despina.api.openai import logprobs
from despina.api.openai.requests import ChatRequest, CompletionRequest, Request
from despina.protocol.generation import Logprob
from despina.text.chat.events import CallArguments, CallStart, Event
from despina.text.completion import num_samples, outcome
from despina.text.detokenizer import Detokenizer
from despina.text.generator import TextDelta
from despina.text.prompts import Prompt
from despina.text.tokenizer import Tokenizer

Choice = dict[str, Any]


class Choices(ABC):
    """The choices of one request. Sample i of the prompt in row r is choice `r * n + i`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, tokenizer: Tokenizer, prompts: Sequence[list[int]], body: Request, *, plain: bool
    ) -> None:
        self.prompts, self.n = prompts, num_samples(body)
        self._tokenizer, self._vocabulary = tokenizer, tokenizer.vocabulary
        self._with_ids = body.get("return_token_ids", False)
        self._prompt_logprobs = body.get("prompt_logprobs")
        # Whether a chunk that is not a choice's last depends on nothing but its index and text.
        self.plain = plain and not self._with_ids and self._prompt_logprobs is None

    @abstractmethod
    def whole(self, index: int, delta: TextDelta) -> Choice: ...

    def chunk(self, index: int, delta: TextDelta) -> Choice:
        return self.whole(index, delta)

    def opening(self) -> list[Choice]:
        """What a stream starts with."""
        return []

    def beside_choices(self, first: TextDelta | None) -> dict[str, Any]:
        """More fields for the whole reply, or, with no delta, for a stream's first chunk."""
        return {}

    def count(self, delta: TextDelta) -> int:
        """The tokens that the delta adds to the usage."""
        return len(delta.token_ids)

    def _choice(self, index: int, content: Choice, table: Any, delta: TextDelta) -> Choice:
        choice = {
            "index": index,
            **content,
            "logprobs": table,
            "finish_reason": outcome(delta),
            "stop_reason": delta.stop_reason,
        }
        return choice | {"token_ids": delta.token_ids} if self._with_ids else choice

    def _about_prompt(self, row: int, first: TextDelta | None) -> dict[str, Any]:
        """vLLM's fields."""
        prompt, most = self.prompts[row], self._prompt_logprobs
        fields: dict[str, Any] = {"prompt_token_ids": prompt} if self._with_ids else {}
        if first and most is not None:
            scores = first.prompt_logprobs or ()
            fields["prompt_logprobs"] = logprobs.prompt_logprobs(
                self._vocabulary, prompt, scores, most
            )
        return fields


class _PromptPart(NamedTuple):
    """What each sample's first chunk says of its prompt."""

    text: str
    table: dict[str, list[Any]]
    fields: dict[str, Any]


class CompletionChoices(Choices):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompts: Sequence[list[int]],
        body: CompletionRequest,
        *,
        echo: Sequence[Prompt] | None,  # The prompts as they were sent.
        echo_only: bool,  # The engine cannot make less than one token, so drop that one.
    ) -> None:
        self._logprobs = body.get("logprobs")
        super().__init__(tokenizer, prompts, body, plain=self._logprobs is None and echo is None)
        self._skip_special_tokens = body.get("skip_special_tokens") is not False
        self._echo, self._echo_only = echo, echo_only
        self._offsets: dict[int, _TextOffsets] = {}  # For the choices that have begun.
        self._prompt_parts: dict[int, _PromptPart] = {}  # By row, until all its samples have begun.
        self._num_begun = Counter[int]()

    def whole(self, index: int, delta: TextDelta) -> Choice:
        if self._echo_only:
            delta = msgspec.structs.replace(
                delta, text="", token_ids=[], logprobs=[], finish_reason="length", stop_reason=None
            )
        if self.plain:
            return self._choice(index, {"text": delta.text}, None, delta)
        before = _PromptPart("", {}, {})
        if index not in self._offsets:
            before, prompt = self._take_prompt_part(index // self.n, delta), index // self.n
            self._offsets[index] = self._text_offsets(
                self.prompts[prompt], len(before.text), self._skip_special_tokens
            )
        table = None
        if self._logprobs is not None:
            offsets = self._offsets[index].add(delta.token_ids)
            table = self._table(delta.token_ids, delta.logprobs or (), offsets)
            table = {key: before.table.get(key, []) + column for key, column in table.items()}
        return self._choice(
            index, {"text": before.text + delta.text, **before.fields}, table, delta
        )

    def count(self, delta: TextDelta) -> int:
        return 0 if self._echo_only else len(delta.token_ids)

    def _take_prompt_part(self, row: int, first: TextDelta) -> _PromptPart:
        if row not in self._prompt_parts:
            part = _PromptPart(*self._echoed(row, first), self._about_prompt(row, first))
            self._prompt_parts[row] = part
        self._num_begun[row] += 1
        is_last = self._num_begun[row] == self.n
        return self._prompt_parts.pop(row) if is_last else self._prompt_parts[row]

    def _echoed(self, row: int, first: TextDelta) -> tuple[str, dict[str, list[Any]]]:
        """The text that comes before the output, and its rows of the table."""
        if self._echo is None:
            return "", {}
        sent, prompt = self._echo[row], self.prompts[row]
        skip = self._skip_special_tokens and not isinstance(sent, str)
        text = (
            sent
            if isinstance(sent, str)
            else self._tokenizer.decode(prompt, skip_special_tokens=skip)
        )
        if self._logprobs is None:
            return text, {}
        # The tokens may spell more than the text at its start: a BOS, or a space.
        counter = self._text_offsets([], 0, skip)
        offsets = [max(0, x - counter.end + len(text)) for x in counter.add(prompt)]
        table = self._table(prompt[1:], first.prompt_logprobs or (), offsets[1:])
        unscored = self._vocabulary.label(prompt[0]), None, None, offsets[0]
        return text, {key: [x, *table[key]] for key, x in zip(table, unscored, strict=True)}

    def _table(
        self, token_ids: Sequence[int], scores: Sequence[Logprob], offsets: list[int]
    ) -> dict[str, list[Any]]:
        vocabulary, most = self._vocabulary, self._logprobs or 0
        return {
            "tokens": list(map(vocabulary.label, token_ids)),
            "token_logprobs": [logprobs.finite(each.value) for each in scores],
            "top_logprobs": logprobs.top_logprobs(vocabulary, token_ids, scores, most),
            "text_offset": offsets,
        }

    def _text_offsets(self, prompt: list[int], start: int, skip: bool) -> "_TextOffsets":
        return _TextOffsets(Detokenizer(self._vocabulary, prompt, skip_special_tokens=skip), start)


class ChatChoices(Choices):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], body: ChatRequest) -> None:
        super().__init__(tokenizer, [prompt], body, plain=not body.get("logprobs"))

    def whole(self, index: int, delta: TextDelta) -> Choice:
        calls = [
            _call(place, each.id, each.name, each.arguments)
            for place, each in enumerate(delta.tool_calls)
        ]
        message = {"role": "assistant", **_message(delta, calls)}
        return self._choice(index, {"message": message}, self._table(delta), delta)

    def chunk(self, index: int, delta: TextDelta) -> Choice:
        message = _message(delta, _call_deltas(delta.chat_events))
        return self._choice(index, {"delta": message}, self._table(delta), delta)

    def opening(self) -> list[Choice]:
        role = {"delta": {"role": "assistant"}}
        return [self._choice(index, role, None, TextDelta(0, "", [])) for index in range(self.n)]

    def beside_choices(self, first: TextDelta | None) -> dict[str, Any]:
        return self._about_prompt(0, first)

    def _table(self, delta: TextDelta) -> dict[str, Any] | None:
        if delta.content_logprobs is None:
            return None
        return {"content": logprobs.content_logprobs(self._vocabulary, delta.content_logprobs)}


class _TextOffsets:
    def __init__(self, detokenizer: Detokenizer, start: int) -> None:
        self._detokenizer = detokenizer
        self.end = start

    def add(self, token_ids: list[int]) -> list[int]:
        """The character at which each token starts."""
        lengths = (len(self._detokenizer.add((token,))) for token in token_ids)
        *starts, self.end = accumulate(lengths, initial=self.end)
        return starts


def _message(delta: TextDelta, calls: list[Choice]) -> Choice:
    message: Choice = {"content": delta.text}
    if reasoning := delta.reasoning:  # Clients know it by either name.
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls:
        message |= {"content": delta.text or None, "tool_calls": calls}
    return message


def _call(index: int, call_id: str, name: str, arguments: str) -> Choice:
    function = {"name": name, "arguments": arguments}
    return {"index": index, "id": call_id, "type": "function", "function": function}


def _call_deltas(events: Sequence[Event]) -> list[Choice]:
    """One for each call, since clients add up a chunk's entries wrongly if an index repeats."""
    calls: dict[int, Choice] = {}
    for event in events:
        if isinstance(event, CallStart):
            calls[event.index] = _call(event.index, event.id, event.name, "")
        elif isinstance(event, CallArguments):
            empty = {"index": event.index, "function": {"arguments": ""}}
            calls.setdefault(event.index, empty)["function"]["arguments"] += event.text
    return list(calls.values())
