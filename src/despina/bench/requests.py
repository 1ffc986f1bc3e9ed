"""What a run sends: each request's prompt, and the length of its reply."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from despina.bench.plan import MAX_LENGTH, BenchError, Load
from despina.bench.prompts import random_prompts
from despina.bench.target import Prompt

Request = tuple[Prompt, int]


class _Line(msgspec.Struct):
    prompt: str
    output_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_LENGTH)] | None = None


def requests_of(load: Load, *, as_ids: bool) -> Iterator[Request]:
    """Endless. The first is for warming up. Raises `BenchError` at once for a bad file."""
    seeded = random.Random(f"lengths {load.seed}")

    def spread(length: int) -> Iterator[int]:
        reach = min(round(length * load.spread), length - 1)
        return (seeded.randint(length - reach, length + reach) for _ in itertools.count())

    outputs = spread(load.output_tokens)
    if load.prompts is None:
        lengths, shared = spread(load.prompt_tokens), load.shared_prefix_tokens
        prompts = random_prompts(lengths, as_ids=as_ids, seed=load.seed, shared=shared)
        return zip(prompts, outputs, strict=False)
    if as_ids:
        raise BenchError("--prompts holds text, but this model takes ids. Name another: --model.")
    lines = itertools.chain([_Line("Hello")], itertools.cycle(_read(Path(load.prompts))))
    return ((each.prompt, each.output_tokens or next(outputs)) for each in lines)


def _read(path: Path) -> list[_Line]:
    lines, place = [], f"{path}"
    try:
        data = path.read_bytes()
        for number, text in enumerate(data.decode(json.detect_encoding(data)).split("\n"), 1):
            place = f"line {number} of {path}"
            lines += [msgspec.json.decode(text, type=_Line)] if text.strip() else []
        if not lines:
            raise ValueError("there is no prompt")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise BenchError(
            f'--prompts cannot read {place}: {error}. It needs lines such as {{"prompt": "Hi"}}, '
            "in UTF-8."
        ) from None
    return lines
