"""Who holds each KV block, and which blocks can be found again by their contents."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile


class BlockPool:
    """A block that nobody holds keeps its keys until its room is needed, oldest first."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks
        self._blank = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, list[bytes]] = {}
        self.on_forget: Callable[[bytes], None] | None = None  # Given each key that is lost.
        self.on_use: Callable[[bytes], None] | None = None  # And each that is new, or released.

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def find_leading(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the keys, up to the first that is not found."""
        return [self._by_key[key] for key in takewhile(self._by_key.__contains__, keys)]

    def name(self, block: int, key: bytes) -> bool:
        """Let the block be found by the key, unless another already is."""
        if key in self._by_key:
            return False
        self._by_key[key] = block
        self._keys.setdefault(block, []).append(key)
        if self.on_use:
            self.on_use(key)
        return True

    def forget(self, key: bytes) -> None:
        if (block := self._by_key.pop(key, None)) is None:
            return
        if self.on_forget:
            self.on_forget(key)
        self._keys[block].remove(key)
        if not self._keys[block]:
            del self._keys[block]
            if not self._holders[block]:
                del self._evictable[block]
                self._blank.append(block)

    def forget_all(self) -> None:
        for key in [*self._by_key]:
            self.forget(key)

    def count_unheld(self, blocks: Sequence[int]) -> int:
        """By how much `share` would lower `num_free`."""
        return sum(not self._holders[block] for block in blocks)

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._holders[block] += 1

    def touch(self, block: int) -> None:
        """Make it the last to be evicted."""
        if block in self._evictable:
            self._evictable.move_to_end(block)

    def take(self, count: int) -> list[int]:
        return [self._take() for _ in range(count)]

    def _take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            for key in self._keys.pop(block):
                del self._by_key[key]
                if self.on_forget:
                    self.on_forget(key)
        self._holders[block] = 1
        return block

    def release(self, blocks: Sequence[int]) -> None:
        # A block is of no use without those before it, so the last is the first to be evicted.
        for block in reversed(blocks):
            assert self._holders[block] > 0
            self._holders[block] -= 1
            if self.on_use:
                for key in self._keys.get(block, ()):
                    self.on_use(key)
            if self._holders[block]:
                continue
            if block in self._keys:
                self._evictable[block] = None
            else:
                self._blank.append(block)
