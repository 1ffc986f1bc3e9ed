"""The two ends of a KV hand-off, as the cache's accounts see them. Plain data.

A context-only request leaves a lease on its prompt's blocks. A request that brings the ticket
first fetches them into this engine's prefix cache, and then runs like any repeated prompt.
"""

import secrets
from dataclasses import dataclass

from despina.engine.cache.blocks import BlockPool
from despina.engine.cache.keys import BlockKeys
from despina.kernels.interface import Int32Array
from despina.protocol.generation import Ticket


@dataclass(eq=False, slots=True)
class Fetch:
    """Its blocks are held until the copy has ended, even if nobody waits for them any more."""

    ticket: Ticket | None  # Without one, it loads from host memory.
    blocks: list[int]  # One for each of the lease's.
    missing: dict[int, bytes]  # By their index: the names of the blocks that are to be copied.
    prefix: tuple[BlockKeys, Int32Array] | None = None  # What the blocks will hold.


class Leases:
    """Any thread may call `claim`. The rest is for the scheduler's."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._unclaimed: dict[bytes, list[int]] = {}  # Whoever pops one must release its blocks.
        self._names: dict[tuple[int, int], bytes] = {}  # By client and request.

    def grant(self, client: int, first_id: int, blocks: list[int]) -> bytes:
        lease = self._names[client, first_id] = secrets.token_bytes(16)
        self._pool.share(blocks)
        self._unclaimed[lease] = [*blocks]
        return lease

    def claim(self, lease: bytes) -> list[int] | None:
        return self._unclaimed.pop(lease, None)

    def end(self, blocks: list[int]) -> None:
        """Of a claim."""
        self._pool.release(blocks)

    def revoke(self, client: int, first_id: int | None = None) -> None:
        """One of the client's leases or all, unless they are claimed already."""
        theirs = (each for owner, each in self._names if owner == client)
        for each in list(theirs) if first_id is None else [first_id]:
            self.end(self.claim(self._names.pop((client, each), b"")) or [])
