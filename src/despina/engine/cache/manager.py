"""The KV cache's accounts. Plain data, no tensors.

The scheduler asks how much of a prompt is here, and whether some growth fits. It takes the blocks
in a call of its own, and releases them in another.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from despina.engine.cache.blocks import BlockPool
from despina.engine.cache.keys import BlockKeys
from despina.engine.cache.leases import Fetch, Leases
from despina.engine.steps import Changes
from despina.kernels.interface import Int32Array
from despina.protocol.generation import Ticket


@dataclass(eq=False, slots=True)
class Allocation:
    """What one sequence holds. Its keys outlast its blocks, when it is preempted."""

    keys: BlockKeys
    blocks: list[int] = field(default_factory=list)


class PrefixHit(NamedTuple):
    num_tokens: int
    blocks: list[int]  # Full ones, which are shared.
    tail: int | None  # A part-filled one, which is copied.


class CacheManager:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self._pool = BlockPool(num_blocks)
        self.leases = Leases(self._pool)
        self._pending_tails: set[bytes] = set()  # The step being planned has yet to fill these.

    @property
    def num_free(self) -> int:
        return self._pool.num_free

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def begin_step(self) -> None:
        self._pending_tails.clear()

    def find(self, allocation: Allocation, prefix: Int32Array) -> PrefixHit | None:
        """How much of the prefix is here. None says that all of it will be, after this step."""
        blocks = self._pool.find_leading(allocation.keys.full(prefix))
        num_tokens = len(blocks) * self.block_size
        if len(prefix) - num_tokens < self.block_size and (key := allocation.keys.tail(prefix)):
            if key in self._pending_tails:
                return None
            if (tail := self._pool.find(key)) is not None:
                return PrefixHit(len(prefix), blocks, tail)
        return PrefixHit(num_tokens, blocks, None)

    def fits(self, hit: PrefixHit, num_tokens: int, headroom: int) -> bool:
        """Whether a sequence of that length would leave `headroom` blocks free."""
        missing = self.blocks_for(num_tokens) - len(hit.blocks)
        return missing + self._pool.count_unheld(hit.blocks) + headroom <= self.num_free

    def allocate(
        self, allocation: Allocation, hit: PrefixHit, num_tokens: int, changes: Changes
    ) -> None:
        allocation.blocks = self._extended(hit, self.blocks_for(num_tokens))
        if hit.tail is not None:
            changes.copies.append((hit.tail, allocation.blocks[len(hit.blocks)]))

    def grow(self, allocation: Allocation, slot: int, changes: Changes) -> None:
        """By one block, which is free."""
        allocation.blocks.append(block := self._pool.take())
        changes.new_blocks.append((slot, len(allocation.blocks) - 1, block))

    def release(self, allocation: Allocation) -> None:
        self._pool.release(allocation.blocks)
        allocation.blocks = []

    def cache_blocks(self, allocation: Allocation, computed: Int32Array, since: int) -> None:
        """Offer for reuse the blocks that `computed` fills after its first `since` tokens."""
        keys = allocation.keys.full(computed)
        for index in range(since // self.block_size, len(keys)):
            self._pool.name(allocation.blocks[index], keys[index])

    def cache_tail(self, allocation: Allocation, computed: Int32Array) -> None:
        """Offer the part-filled block in which `computed` ends."""
        key = allocation.keys.tail(computed)
        if key and self._pool.name(allocation.blocks[len(computed) // self.block_size], key):
            self._pending_tails.add(key)

    def evict(self, keys: list[bytes]) -> None:
        for key in keys:
            self._pool.forget(key)

    def begin_fetch(
        self, ticket: Ticket, allocation: Allocation, hit: PrefixHit, prefix: Int32Array
    ) -> Fetch:
        """Take the blocks into which the rest of the prefix is to be copied."""
        keys = allocation.keys.full(prefix)[len(hit.blocks) :]
        keys += filter(None, [allocation.keys.tail(prefix)])
        return Fetch(ticket, self._extended(hit, self.blocks_for(len(prefix))), keys)

    def end_fetch(self, fetch: Fetch, *, arrived: bool) -> None:
        if arrived:
            for block, key in zip(fetch.blocks[fetch.num_found :], fetch.keys, strict=True):
                self._pool.name(block, key)
        self._pool.release(fetch.blocks)

    def _extended(self, hit: PrefixHit, num_blocks: int) -> list[int]:
        self._pool.share(hit.blocks)
        return hit.blocks + [self._pool.take() for _ in range(num_blocks - len(hit.blocks))]
