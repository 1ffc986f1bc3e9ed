"""The prompts of a run.

Each starts with a tag that ignores the seed. A prefix cache matches from the first token on, so
it can serve nothing from an earlier run, even of the very same command.
"""

import random
from collections.abc import Iterator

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


def random_prompts(num_tokens: int, *, as_ids: bool, seed: int) -> Iterator[Prompt]:
    """Endless prompts of `num_tokens` ids, or of as many words."""
    fresh, seeded = random.Random(), random.Random(f"prompts {seed}")
    num_tag = min(_TAG_TOKENS, num_tokens)
    num_body = num_tokens - num_tag
    while True:
        if as_ids:
            yield fresh.choices(_IDS, k=num_tag) + seeded.choices(_IDS, k=num_body)
        else:
            words = fresh.choices(_WORDS, k=num_tag) + seeded.choices(_WORDS, k=num_body)
            yield " " + " ".join(words)
