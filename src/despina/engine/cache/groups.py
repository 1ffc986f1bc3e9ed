"""The kinds of thing that a model's layers keep, and how many blocks a sequence needs for them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheGroups:
    """A group is some layers with the same window. A sequence has a block table for each group.

    All groups, and the snapshots of recurrent states, take their blocks from one pool.
    """

    block_size: int
    max_num_tokens: int  # In a step.
    windows: tuple[int | None, ...] = (None,)  # None keeps all positions.
    snapshot_blocks: int = 0  # That hold a copy of one sequence's recurrent states.

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def first_block(self, window: int | None, position: int) -> int:
        """The first that the token at this position attends to."""
        return 0 if window is None else max(position + 1 - window, 0) // self.block_size

    def most_held(self, window: int) -> int:
        """The blocks that a window covers as it moves over the longest chunk."""
        return self.blocks_for(window + self.max_num_tokens) + 1

    def growth(self, num_blocks: int, num_tokens: int) -> int:
        """The most new blocks held at once, as tables of that length grow to cover the tokens."""
        missing = self.blocks_for(num_tokens) - num_blocks
        return sum(missing if x is None else min(missing, self.most_held(x)) for x in self.windows)

    def least_pool(self, num_tokens: int) -> int:
        """The blocks in which a lone sequence of that length always runs, whatever it reuses."""
        whole = self.blocks_for(num_tokens)
        return self.snapshot_blocks + sum(
            whole if x is None else min(whole, self.most_held(x) + self.blocks_for(x) + 1)
            for x in self.windows
        )
