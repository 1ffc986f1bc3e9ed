"""KV offloading: a second, larger prefix cache in host memory. Plain data, no tensors.

It is write-through. A block is stored in the step after the one that fills it, so evicting it later
costs nothing. A step's copies run beside it, and end before it does.
"""

from collections import deque

from despina.engine.cache.blocks import BlockPool
from despina.engine.cache.groups import CacheGroups
from despina.engine.cache.keys import BlockKeys
from despina.engine.cache.leases import Fetch
from despina.engine.cache.prefixes import PrefixCache
from despina.engine.steps import Changes
from despina.kernels.interface import Int32Array


class HostTier:
    def __init__(self, device: BlockPool, num_blocks: int, groups: CacheGroups) -> None:
        self._device, self._pool = device, BlockPool(num_blocks)
        self.prefixes = PrefixCache(self._pool, groups)
        self._unstored: dict[bytes, None] = {}
        self._storing: dict[int, tuple[bytes, int]] = {}  # By host block, for the next step.
        self._loads: dict[Fetch, deque[tuple[int, int]]] = {}  # Host blocks, and device blocks.
        device.on_use = self._use

    def match(self, keys: BlockKeys, prefix: Int32Array) -> int:
        """How many of its tokens are here."""
        hit = self.prefixes.find(keys, prefix)
        return hit.num_tokens if hit else 0

    def begin_load(self, fetch: Fetch) -> None:
        """What it lacks is all here."""
        self._pool.share(sources := self._pool.find_leading(fetch.missing.values()))
        targets = (fetch.blocks[at] for at in fetch.missing)
        self._loads[fetch] = deque(zip(sources, targets, strict=True))

    def take_loaded(self) -> list[Fetch]:
        """Before a step is planned: those that earlier steps complete."""
        loaded = [fetch for fetch, left in self._loads.items() if not left]
        self._loads = {fetch: left for fetch, left in self._loads.items() if left}
        return loaded

    def plan_stores(self, changes: Changes) -> None:
        """Before a step is planned, when earlier ones fill every named block but new snapshots."""
        unwritten = {block for _, blocks in changes.saves for block in blocks}
        names, self._unstored = self._unstored, {}
        for name in names:
            if (block := self._device.find(name)) in unwritten:
                self._unstored[name] = None
            elif block is not None and self._pool.num_free:
                (target,) = self._pool.take(1)
                self._pool.name(target, name)
                self._pool.release([target])
                self._storing[target] = name, block

    def plan_loads(self, changes: Changes, most: float) -> None:
        for left in self._loads.values():
            while left and len(changes.loads) < most:
                changes.loads.append(left.popleft())
        self._pool.release([source for source, _ in changes.loads])

    def add_stores(self, changes: Changes) -> None:
        """Once the step is planned."""
        for target, (name, block) in self._storing.items():
            is_kept = self._device.find(name) == block
            (changes.stores if is_kept else changes.urgent_stores).append((block, target))
        self._storing.clear()

    def clear(self) -> None:
        self._pool.forget_all()
        for fetch in self._loads:
            fetch.missing.clear()  # So its blocks get no names.

    def _use(self, name: bytes) -> None:
        if (block := self._pool.find(name)) is None:
            self._unstored[name] = None
        else:
            self._pool.touch(block)
