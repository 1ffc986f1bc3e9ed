"""The prefix cache: naming blocks by their contents, and finding the longest prefix to resume."""

from collections.abc import Iterator
from typing import NamedTuple

from despina.engine.cache.blocks import BlockPool
from despina.engine.cache.events import EventLog
from despina.engine.cache.groups import CacheGroups
from despina.engine.cache.keys import BlockKeys
from despina.kernels.interface import Int32Array


class PrefixHit(NamedTuple):
    """A prefix that every group can serve."""

    num_tokens: int
    blocks: list[list[int]]  # By group, the full blocks that the next token attends to.
    tails: list[int]  # By group, the part-filled block, if the prefix ends within one.
    snapshot: list[int]
    num_matched: int  # Tokens that the groups without a window hold, which may be more.


class PrefixCache:
    """A block's name in the pool is the key of its tokens, and a tag for what it holds of them."""

    def __init__(self, pool: BlockPool, groups: CacheGroups) -> None:
        self._pool, self._groups = pool, groups
        count = len(groups.windows)
        tags = [tag.to_bytes(2) if tag else b"" for tag in range(count + groups.snapshot_blocks)]
        self._group_tags, self._snapshot_tags = tags[:count], tags[count:]
        self.pending: set[bytes] = set()  # Prefixes that can be resumed after this step.
        self._events: EventLog | None = None
        # The group that events describe. One with a window is only the last resort.
        self._logged_tag = tags[groups.windows.index(None) if None in groups.windows else 0]

    def log_events(self) -> EventLog:
        self._events = EventLog()
        self._pool.on_forget = self._events.removed
        return self._events

    def announce(self, keys: BlockKeys, prefix: Int32Array, first: int) -> None:
        """Log the prefix's full blocks, from that index on, that have been named."""
        if self._events:
            full, tag = keys.full(prefix), self._logged_tag
            names = {index: full[index] + tag for index in range(first, len(full))}
            found = {index: x for index, x in names.items() if self._pool.find(x) is not None}
            self._events.stored(keys, prefix, found)

    def find(self, keys: BlockKeys, prefix: Int32Array) -> PrefixHit | None:
        """None says that a longer one is pending."""
        full, size = keys.full(prefix), self._groups.block_size
        leading = {
            tag: self._pool.find_leading([key + tag for key in full])
            for tag, window in zip(self._group_tags, self._groups.windows, strict=True)
            if window is None
        }
        matched = min(map(len, leading.values()), default=len(full))
        for end in self._candidates(len(prefix), matched):
            key = keys.last(prefix[:end]) if end % size else full[end // size - 1]
            if key in self.pending:
                return None
            tails = self._find_all(key, self._group_tags if end % size else [])
            if tails is None or (snapshot := self.find_snapshot(key)) is None:
                continue
            if (blocks := self._attended(full, end, leading)) is not None:
                return PrefixHit(end, blocks, tails, snapshot, matched * size if leading else end)
        return PrefixHit(0, [[] for _ in self._group_tags], [], [], matched * size * bool(leading))

    def find_snapshot(self, key: bytes) -> list[int] | None:
        return self._find_all(key, self._snapshot_tags)

    def names(self, keys: BlockKeys, prefix: Int32Array) -> list[bytes]:
        """Of all blocks that resuming the prefix takes: each group's in turn, then a snapshot's."""
        if not len(prefix):
            return []
        covering, names = keys.full(prefix), []
        covering += [keys.last(prefix)] * (len(prefix) % self._groups.block_size > 0)
        for tag, window in zip(self._group_tags, self._groups.windows, strict=True):
            first = self._groups.first_block(window, len(prefix))
            names += [key + tag for key in covering[first:]]
        return names + [covering[-1] + tag for tag in self._snapshot_tags]

    def name(self, group: int, block: int, key: bytes) -> bool:
        return self._pool.name(block, key + self._group_tags[group])

    def name_snapshot(self, blocks: list[int], key: bytes) -> None:
        for block, tag in zip(blocks, self._snapshot_tags, strict=True):
            self._pool.forget(key + tag)  # What eviction has left of an earlier one.
            self._pool.name(block, key + tag)

    def evict(self, key: bytes) -> None:
        for tag in self._group_tags + self._snapshot_tags:
            self._pool.forget(key + tag)

    def _candidates(self, num_tokens: int, matched: int) -> Iterator[int]:
        """Where a hit may end, longest first.

        Within a block, that is the whole prefix, or wherever an answer left its recurrent states.
        """
        size = self._groups.block_size
        last = min(num_tokens, (matched + 1) * size - 1)
        if self._snapshot_tags:
            yield from range(last, matched * size, -1)
        elif last == num_tokens > matched * size:
            yield last
        yield from range(matched * size, 0, -size)

    def _attended(
        self, full: list[bytes], end: int, leading: dict[bytes, list[int]]
    ) -> list[list[int]] | None:
        count, found = end // self._groups.block_size, []
        for tag, window in zip(self._group_tags, self._groups.windows, strict=True):
            if window is None:
                found.append(leading[tag][:count])
                continue
            keys = full[self._groups.first_block(window, end) : count]
            found.append(self._pool.find_leading([key + tag for key in keys]))
            if len(found[-1]) < len(keys):
                return None
        return found

    def _find_all(self, key: bytes, tags: list[bytes]) -> list[int] | None:
        blocks = self._pool.find_leading(key + tag for tag in tags)
        return blocks if len(blocks) == len(tags) else None
