"""How a delta is written as a choice, in completions and in chat."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar

import msgspec

from despina.protocol.generation import Logprob
from despina.text.completion import outcome
from despina.text.detokenizer import Detokenizer, Vocabulary
from despina.text.generator import TextDelta
from despina.text.prompts import Prompt
from despina.text.tokenizer import Tokenizer

Choice = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Choices(ABC):
    """The choices of one request. Sample i of the prompt in row r is choice `r * n + i`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, prompts: Sequence[list[int]], n: int, *, plain: bool) -> None:
        self.prompts = prompts
        self.n = n
        # Whether a chunk that is not a choice's last depends on nothing but its index and text.
        self.plain = plain

    @abstractmethod
    def whole(self, index: int, delta: TextDelta) -> Choice: ...

    def chunk(self, index: int, delta: TextDelta) -> Choice:
        return self.whole(index, delta)

    def opening(self) -> list[Choice]:
        """What a stream starts with."""
        return []

    def count(self, delta: TextDelta) -> int:
        """The tokens that the delta adds to the usage."""
        return len(delta.token_ids)


class CompletionChoices(Choices):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompts: Sequence[list[int]],
        n: int,
        *,
        logprobs: bool,
        skip_special_tokens: bool,
        echo: Sequence[Prompt] | None,  # The prompts as they were sent.
        echo_only: bool,  # The engine cannot make less than one token, so drop that one.
    ) -> None:
        super().__init__(prompts, n, plain=not logprobs and echo is None)
        self._tokenizer = tokenizer
        self._logprobs = logprobs
        self._skip_special_tokens = skip_special_tokens
        self._echo = echo
        self._echo_only = echo_only
        self._offsets: dict[int, _TextOffsets] = {}  # For the choices that have begun.

    def whole(self, index: int, delta: TextDelta) -> Choice:
        if self._echo_only:
            delta = msgspec.structs.replace(
                delta, text="", token_ids=[], logprobs=[], finish_reason="length", stop_reason=None
            )
        if self.plain:
            return _choice(index, {"text": delta.text}, None, delta)
        text, token_ids = delta.text, delta.token_ids
        logprobs: list[Logprob | None] = [*(delta.logprobs or ())]
        offsets: list[int] = []
        if index not in self._offsets:
            prompt = self.prompts[index // self.n]
            echoed, offsets = self._echoed(index // self.n)
            self._offsets[index] = self._text_offsets(
                prompt, len(echoed), self._skip_special_tokens
            )
            if self._echo is not None:
                text, token_ids = echoed + text, prompt + token_ids
                logprobs = [None, *(delta.prompt_logprobs or ()), *logprobs]
        if not self._logprobs:
            return _choice(index, {"text": text}, None, delta)
        table = {
            "tokens": list(map(self._tokenizer.vocabulary.label, token_ids)),
            "token_logprobs": [each and _finite(each.value) for each in logprobs],
            "top_logprobs": list(map(self._alternatives, token_ids, logprobs)),
            "text_offset": offsets + self._offsets[index].add(delta.token_ids),
        }
        return _choice(index, {"text": text}, table, delta)

    def count(self, delta: TextDelta) -> int:
        return 0 if self._echo_only else len(delta.token_ids)

    def _echoed(self, row: int) -> tuple[str, list[int]]:
        """The text that comes before the output, and where each of its tokens starts."""
        if self._echo is None:
            return "", []
        sent = self._echo[row]
        skip = self._skip_special_tokens and not isinstance(sent, str)
        text = (
            sent
            if isinstance(sent, str)
            else self._tokenizer.decode(sent, skip_special_tokens=skip)
        )
        if not self._logprobs:
            return text, []
        # The tokens may spell more than the text at its start: a BOS, or a space.
        counter = self._text_offsets([], 0, skip)
        offsets = counter.add(self.prompts[row])
        return text, [max(0, offset - counter.end + len(text)) for offset in offsets]

    def _text_offsets(self, prompt: list[int], start: int, skip: bool) -> "_TextOffsets":
        vocabulary = self._tokenizer.vocabulary
        return _TextOffsets(Detokenizer(vocabulary, prompt, skip_special_tokens=skip), start)

    def _alternatives(self, token_id: int, logprob: Logprob | None) -> dict[str, float] | None:
        if logprob is None:
            return None
        found: dict[str, float] = {}
        for other, value in [*logprob.top, (token_id, logprob.value)]:
            found.setdefault(self._tokenizer.vocabulary.label(other), _finite(value))
        return found


class ChatChoices(Choices):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, vocabulary: Vocabulary, prompt: list[int], n: int, *, logprobs: bool):
        super().__init__([prompt], n, plain=not logprobs)
        self._vocabulary = vocabulary

    def whole(self, index: int, delta: TextDelta) -> Choice:
        message = {"role": "assistant", **_message(delta)}
        return _choice(index, {"message": message}, self._logprobs(delta), delta)

    def chunk(self, index: int, delta: TextDelta) -> Choice:
        return _choice(index, {"delta": _message(delta)}, self._logprobs(delta), delta)

    def opening(self) -> list[Choice]:
        role = {"delta": {"role": "assistant"}}
        return [_choice(index, role, None, TextDelta(index, "", [])) for index in range(self.n)]

    def _logprobs(self, delta: TextDelta) -> dict[str, Any] | None:
        if delta.logprobs is None:
            return None
        content = [
            self._token(token_id, logprob.value)
            | {"top_logprobs": [self._token(*other) for other in logprob.top]}
            for token_id, logprob in zip(delta.token_ids, delta.logprobs, strict=True)
        ]
        return {"content": content}

    def _token(self, token_id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._vocabulary.label(token_id),
            "logprob": _finite(logprob),
            "bytes": list(self._vocabulary.all_bytes[token_id]),
        }


class _TextOffsets:
    def __init__(self, detokenizer: Detokenizer, start: int) -> None:
        self._detokenizer = detokenizer
        self.end = start

    def add(self, token_ids: list[int]) -> list[int]:
        """The character at which each token starts."""
        lengths = (len(self._detokenizer.add((token,))) for token in token_ids)
        *starts, self.end = accumulate(lengths, initial=self.end)
        return starts


def _message(delta: TextDelta) -> Choice:
    message: Choice = {"content": delta.text}
    if delta.reasoning:  # Clients know it by either name.
        message["reasoning"] = message["reasoning_content"] = delta.reasoning
    if delta.tool_calls:
        message["content"] = delta.text or None
        message["tool_calls"] = [
            {
                "index": index,
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for index, call in enumerate(
                delta.tool_calls, delta.num_tool_calls - len(delta.tool_calls)
            )
        ]
    return message


def _choice(index: int, content: Choice, logprobs: Any, delta: TextDelta) -> Choice:
    return {
        "index": index,
        **content,
        "logprobs": logprobs,
        "finish_reason": outcome(delta),
        "stop_reason": delta.stop_reason,
    }


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
