"""The cache's accounts, for all groups at once. Plain data, no tensors.

The scheduler asks how much of a prompt is here, and whether some growth fits. It takes the blocks
in a call of its own, and releases them in another. What the device must do is added to `changes`.

A group with a window takes its blocks chunk by chunk, and releases those that it has passed. A
recurrent state lives in the sequence's slot, and is reused through snapshots in the pool.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from despina.engine.cache.blocks import BlockPool
from despina.engine.cache.events import EventLog
from despina.engine.cache.groups import CacheGroups
from despina.engine.cache.keys import BlockKeys
from despina.engine.cache.leases import Fetch, Leases
from despina.engine.cache.offload import HostTier
from despina.engine.cache.prefixes import PrefixCache, PrefixHit
from despina.engine.steps import Changes
from despina.kernels.interface import Int32Array
from despina.protocol.generation import Ticket

# A snapshot is as large as a thousand tokens' KV, so it must spare this many blocks of tokens.
_SNAPSHOT_WORTH_BLOCKS = 2


@dataclass(eq=False, slots=True)
class Allocation:
    """What one sequence holds. Its keys outlast its blocks, when it is preempted."""

    keys: BlockKeys
    slot: int = -1
    tables: list[list[int]] = field(default_factory=list)  # By group.
    firsts: list[int] = field(default_factory=list)  # By group. Earlier entries are not held.
    num_tokens: int = 0  # When it was admitted.
    num_reused: int = 0
    cuts: list[int] = field(default_factory=list)  # Where its chunks must end, for snapshots.
    saved_at: int = 0  # The position of its latest snapshot.
    snapshot: list[int] = field(default_factory=list)  # Held for a hand-off.

    @property
    def blocks(self) -> list[int]:
        held = (table[first:] for table, first in zip(self.tables, self.firsts, strict=True))
        return [*chain(*held), *self.snapshot]


class CacheManager:
    def __init__(
        self,
        num_blocks: int,
        groups: CacheGroups,
        *,
        saves_states: bool = True,
        num_host_blocks: int = 0,
    ) -> None:
        self.groups, self.changes = groups, Changes()
        self._pool = BlockPool(num_blocks)
        self._prefixes = PrefixCache(self._pool, groups)
        self.host = HostTier(self._pool, num_host_blocks, groups) if num_host_blocks else None
        self.leases = Leases(self._pool)
        self._size, self._is_recurrent = groups.block_size, groups.snapshot_blocks > 0
        self._windows = [(group, x) for group, x in enumerate(groups.windows) if x is not None]
        saves_states &= self._is_recurrent
        self._snapshot_worth = _SNAPSHOT_WORTH_BLOCKS * self._size if saves_states else math.inf
        # Free blocks that the windows of long prompts will need. Nobody may share the blocks that
        # they have computed meanwhile, so each that they pass is free again.
        self._reserved: dict[Allocation, int] = {}
        self._unfinished: dict[Allocation, Int32Array] = {}  # Prompts that have more chunks.
        # The last step's chunks: the tokens up to the end of each, and whether that is a cut.
        self._chunks: dict[Allocation, tuple[Int32Array, bool]] = {}

    @property
    def num_free(self) -> int:
        return self._pool.num_free - sum(self._reserved.values())

    def log_events(self) -> EventLog:
        """From now on. Call it while the cache is empty."""
        return self._prefixes.log_events()

    def begin_step(self) -> None:
        self._prefixes.pending.clear()
        if self.host:
            self.host.plan_stores(self.changes)
        for allocation, (computed, is_cut) in self._chunks.items():
            if is_cut:
                self.checkpoint(allocation, computed, always=True)
            self._slide(allocation, len(computed))
            self._reserve(allocation)
        self._chunks.clear()

    def take_changes(self) -> Changes:
        changes, self.changes = self.changes, Changes()
        if self.host:
            self.host.add_stores(changes)
        return changes

    def find(self, allocation: Allocation, prefix: Int32Array) -> PrefixHit | None:
        """How much of the prefix is here. None says that another prompt is computing more of it."""
        hit = self._prefixes.find(allocation.keys, prefix)
        if hit and self._unfinished:
            end = (hit.num_matched // self._size + 1) * self._size
            theirs = (x.keys.last(ids[:end]) for x, ids in self._unfinished.items())
            if end <= len(prefix) and allocation.keys.last(prefix[:end]) in theirs:
                return None
        return hit

    def fits(self, hit: PrefixHit, num_tokens: int, headroom: int) -> bool:
        """Whether a sequence that grows to that length would leave `headroom` blocks free."""
        needed = self.groups.growth(hit.num_tokens // self._size, num_tokens)
        needed += sum(map(self._pool.count_unheld, hit.blocks))
        return needed + headroom <= self.num_free and self._may_share(chain(*hit.blocks))

    def allocate(
        self, allocation: Allocation, slot: int, hit: PrefixHit, num_tokens: int, *, hands_off: bool
    ) -> None:
        """With `hands_off`, it also holds a snapshot, of the state before its last token."""
        pool, count = self._pool, hit.num_tokens // self._size
        allocation.slot, allocation.num_tokens = slot, num_tokens
        allocation.num_reused = allocation.saved_at = hit.num_tokens
        allocation.firsts = [count - len(blocks) for blocks in hit.blocks]
        allocation.tables = [[0] * (count - len(blocks)) + blocks for blocks in hit.blocks]
        pool.share([*allocation.blocks, *hit.snapshot])
        if hands_off and hit.num_tokens == num_tokens - 1:
            allocation.snapshot = hit.snapshot
        else:
            pool.release(hit.snapshot)  # It is now the last to be evicted.
            allocation.snapshot = pool.take(self.groups.snapshot_blocks * hands_off)
        for table, window in zip(allocation.tables, self.groups.windows, strict=True):
            covered = num_tokens if window is None else hit.num_tokens
            table += pool.take(self.groups.blocks_for(covered) - count)
        if hit.tails:
            self.changes.copies.append((hit.tails, [table[count] for table in allocation.tables]))
        if self._is_recurrent:
            self.changes.restores.append((slot, hit.snapshot))
            allocation.cuts = self._cuts(hit, num_tokens, hands_off)
        self._reserve(allocation)

    def prefill(self, allocation: Allocation, tokens: Int32Array, start: int, end: int) -> int:
        """Prepare for a chunk of the admitted tokens. Gives its end, which may be sooner."""
        if is_cut := bool(allocation.cuts) and allocation.cuts[0] <= end:
            end = allocation.cuts.pop(0)
            self._prefixes.pending.add(allocation.keys.last(tokens[:end]))
        for group, _ in self._windows:
            self._extend(allocation, group, self.groups.blocks_for(end))
        self._reserve(allocation)
        self.cache_blocks(allocation, tokens[:end], since=start)
        if end == len(tokens) and not self._is_recurrent:
            # So the same prompt, or its next sample, computes only the last token.
            self.checkpoint(allocation, tokens[:-1], always=True, pending=True)
        self._chunks[allocation], self._unfinished[allocation] = (tokens[:end], is_cut), tokens
        if end == len(tokens):
            del self._unfinished[allocation]
        return end

    def grow(self, allocation: Allocation, position: int) -> None:
        """By a block in each group. They are free, and the step has a row at `position`."""
        if allocation not in self._chunks:  # Or else it has earlier rows too.
            self._slide(allocation, position)
        for group, table in enumerate(allocation.tables):
            self._extend(allocation, group, len(table) + 1)

    def cache_blocks(self, allocation: Allocation, computed: Int32Array, since: int) -> None:
        """Offer for reuse the blocks that `computed` fills after its first `since` tokens."""
        keys = allocation.keys.full(computed)
        for group, table in enumerate(allocation.tables):
            for index in range(max(since // self._size, allocation.firsts[group]), len(keys)):
                self._prefixes.name(group, table[index], keys[index])
        self._prefixes.announce(allocation.keys, computed, since // self._size)

    def checkpoint(
        self, allocation: Allocation, computed: Int32Array, *, always: bool, pending: bool = False
    ) -> None:
        """Let others resume just where `computed` ends: `always`, or if a snapshot pays.

        A recurrent state must be at that position when the next step begins.
        """
        is_worth = always or len(computed) - allocation.saved_at >= self._snapshot_worth
        if not (is_worth and len(computed)):
            return
        key, (index, rest) = allocation.keys.last(computed), divmod(len(computed), self._size)
        for group, table in enumerate(allocation.tables if rest else ()):
            is_held = index >= allocation.firsts[group]
            if is_held and self._prefixes.name(group, table[index], key) and pending:
                self._prefixes.pending.add(key)
        if self._is_recurrent:
            self._save_state(allocation, key, len(computed))

    def release(self, allocation: Allocation) -> None:
        self._pool.release(allocation.blocks)
        self._chunks.pop(allocation, None)
        self._unfinished.pop(allocation, None)
        self._reserved.pop(allocation, None)
        allocation.tables, allocation.firsts, allocation.snapshot = [], [], []

    def evict(self, key: bytes) -> None:
        self._prefixes.evict(key)
        if self.host:
            self.host.prefixes.evict(key)

    def clear(self) -> None:
        """No block can be found any more. Their holders keep them."""
        self._pool.forget_all()
        if self.host:
            self.host.clear()

    def grant(self, client: int, first_id: int, allocation: Allocation) -> bytes:
        """A lease on all but the last of its admitted tokens, in the order of a fetch's blocks."""
        position, blocks = allocation.num_tokens - 1, []
        for table, window in zip(allocation.tables, self.groups.windows, strict=True):
            first = self.groups.first_block(window, position)
            blocks += table[first : self.groups.blocks_for(position)]
        return self.leases.grant(client, first_id, blocks + allocation.snapshot)

    def begin_fetch(
        self, ticket: Ticket | None, keys: BlockKeys, prefix: Int32Array
    ) -> Fetch | None:
        """Hold the blocks that resuming the prefix takes, found or blank, if there is room."""
        pool, names = self._pool, self._prefixes.names(keys, prefix)
        found = [pool.find(name) for name in names]
        held = [block for block in found if block is not None]
        missing = {at: names[at] for at, block in enumerate(found) if block is None}
        if len(missing) + pool.count_unheld(held) > self.num_free or not self._may_share(held):
            return None
        pool.share(held)
        blank = iter(pool.take(len(missing)))
        blocks = [next(blank) if x is None else x for x in found]
        return Fetch(ticket, blocks, missing, (keys, prefix))

    def begin_load(self, keys: BlockKeys, prefix: Int32Array) -> Fetch | None:
        """A fetch of a prefix that host memory has."""
        assert self.host
        fetch = self.begin_fetch(None, keys, prefix)
        if fetch and fetch.missing:
            self.host.begin_load(fetch)
            return fetch
        self._pool.release(fetch.blocks if fetch else [])
        return None

    def end_fetch(self, fetch: Fetch, *, arrived: bool) -> None:
        for at, name in fetch.missing.items() if arrived else ():
            self._pool.name(fetch.blocks[at], name)
        if fetch.prefix:
            self._prefixes.announce(*fetch.prefix, first=0)
        self._pool.release(fetch.blocks)

    def _may_share(self, blocks: Iterable[int]) -> bool:
        counted_on = {
            block
            for each in self._reserved
            for group, _ in self._windows
            for block in each.tables[group][self._first_own(each, group) :]
        }
        return not counted_on or counted_on.isdisjoint(blocks)

    def _first_own(self, allocation: Allocation, group: int) -> int:
        return max(allocation.firsts[group], allocation.num_reused // self._size)

    def _cuts(self, hit: PrefixHit, num_tokens: int, hands_off: bool) -> list[int]:
        """Where this prompt parts from earlier ones, and the last block boundary within it."""
        last, cuts = num_tokens - 1, [hit.num_tokens]
        for cut in (hit.num_matched, last if hands_off else last - last % self._size):
            if cut - cuts[-1] >= (1 if hands_off and cut == last else self._snapshot_worth):
                cuts.append(cut)
        return cuts[1:]

    def _save_state(self, allocation: Allocation, key: bytes, position: int) -> None:
        count = self.groups.snapshot_blocks
        if allocation.snapshot and position == allocation.num_tokens - 1:
            self._pool.share(blocks := allocation.snapshot)
        elif self._prefixes.find_snapshot(key) is None and count <= self.num_free:
            blocks = self._pool.take(count)
        else:
            return
        self._prefixes.name_snapshot(blocks, key)
        self._pool.release(blocks)
        self.changes.saves.append((allocation.slot, blocks))
        allocation.saved_at = position

    def _extend(self, allocation: Allocation, group: int, length: int) -> None:
        table = allocation.tables[group]
        for block in self._pool.take(length - len(table)):
            self.changes.new_blocks.append((group, allocation.slot, len(table), block))
            table.append(block)

    def _slide(self, allocation: Allocation, position: int) -> None:
        """One position more is kept than the next row needs, since a hand-off ends one short."""
        for group, window in self._windows:
            first = max(self.groups.first_block(window, position - 1), allocation.firsts[group])
            self._pool.release(allocation.tables[group][allocation.firsts[group] : first])
            allocation.firsts[group] = first

    def _reserve(self, allocation: Allocation) -> None:
        reserved, unfinished = 0, False
        for group, window in self._windows:
            length = len(allocation.tables[group])
            own = length - self._first_own(allocation, group)
            missing = self.groups.blocks_for(allocation.num_tokens) - length
            reserved += min(missing, self.groups.most_held(window) - own)
            unfinished |= missing > 0
        if unfinished:
            self._reserved[allocation] = reserved
        else:
            self._reserved.pop(allocation, None)
