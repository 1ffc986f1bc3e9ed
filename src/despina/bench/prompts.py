"""The prompts of a run.

Each starts with a tag that ignores the seed. A prefix cache matches from the first token on, so
it can serve nothing from an earlier run, even of the very same command.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from despina.bench.target import Prompt

_TAG_TOKENS = 6
# With its leading space, each is one token to the common English tokenizers.
_WORDS = """
    the of and to in is that it for on with as was at by this from or have an they which one you
    had not but what all were when we there can more if no out so said up its about into than them
    only other new some could time these two may then do first any my now such like our over man
    me even most made after also did many before must through back years where much your way well
    down should because each just those people how too little state good very make world still own
    see men work long get here between both life being under never day same another know while
    last might us great old year off come since against go came right used take three
""".split()  # noqa: SIM905
_IDS = range(32, 256)  # The server does not tell its vocabulary's size, but none is smaller.


def random_prompts(
    lengths: Iterable[int], *, as_ids: bool, seed: int, shared: int = 0
) -> Iterator[Prompt]:
    """Of so many ids, or words, after a prefix of `shared` that all have."""
    fresh, seeded = random.Random(), random.Random(f"prompts {seed}")
    tokens: Sequence[Any] = _IDS if as_ids else _WORDS

    def drawn(length: int) -> list[Any]:
        tag = fresh.choices(tokens, k=min(_TAG_TOKENS, length))
        return tag + seeded.choices(tokens, k=length - len(tag))

    prefix = drawn(shared)
    for length in lengths:
        prompt = prefix + drawn(length)
        yield prompt if as_ids else " " + " ".join(prompt)
