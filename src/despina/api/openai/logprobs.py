"""Log-probabilities, in each of the shapes that clients read them in.

A position's alternatives are encoded by themselves. A long reply can then be built in a thread
that never holds the GIL for long, and all samples of a prompt can share the prompt's part.
"""

from collections.abc import Iterable, Sequence

from msgspec import Raw

from despina.api.bodies import encode_json
from despina.protocol.generation import Logprob
from despina.text.detokenizer import Vocabulary

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def content_logprobs(vocabulary: Vocabulary, picked: Iterable[tuple[int, Logprob]]) -> list[Raw]:
    """As chat completions and Responses have them."""

    def entry(token_id: int, value: float) -> dict[str, object]:
        data = list(vocabulary.all_bytes[token_id])
        return {"token": vocabulary.label(token_id), "logprob": finite(value), "bytes": data}

    return [
        _raw(entry(token_id, each.value) | {"top_logprobs": [entry(*x) for x in each.top]})
        for token_id, each in picked
    ]


def top_logprobs(
    vocabulary: Vocabulary, token_ids: Sequence[int], logprobs: Sequence[Logprob], most: int
) -> list[Raw]:
    """As completions have them: by each token's text, the chosen one included."""
    encoded = []
    for token_id, logprob in zip(token_ids, logprobs, strict=True):
        found: dict[str, float] = {}
        for other, value in [*logprob.top[:most], (token_id, logprob.value)]:
            found.setdefault(vocabulary.label(other), finite(value))
        encoded.append(_raw(found))
    return encoded


def prompt_logprobs(
    vocabulary: Vocabulary, prompt: Sequence[int], logprobs: Sequence[Logprob], most: int
) -> list[Raw | None]:
    """As vLLM has them: by each token's id. A token that is not among the best has no rank."""
    encoded: list[Raw | None] = [None]
    for token_id, logprob in zip(prompt[1:], logprobs, strict=True):
        ranked: dict[int, tuple[float, int | None]] = {token_id: (logprob.value, None)}
        ranked |= {x: (value, rank) for rank, (x, value) in enumerate(logprob.top[:most], 1)}
        entries = {
            x: {"logprob": finite(value), "rank": rank, "decoded_token": vocabulary.label(x)}
            for x, (value, rank) in ranked.items()
        }
        encoded.append(_raw(entries))
    return encoded


def _raw(value: object) -> Raw:
    return Raw(encode_json(value))
