"""The prefix cache's changes, as vLLM's KV events. Plain data.

From them a router learns which prompts an engine holds. They cover the full blocks of one group.
"""

from itertools import groupby

import msgspec

from despina.engine.cache.keys import BlockKeys
from despina.kernels.interface import Int32Array
from despina.protocol.attachments import Adapter, Attachment

_MEDIUM = "GPU"  # Routers mean by it the engine's own cache, on whatever device.


class BlockStored(msgspec.Struct, tag=True, kw_only=True):
    """Consecutive blocks of one sequence."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None = None
    medium: str = _MEDIUM
    lora_name: str | None


class BlockRemoved(msgspec.Struct, tag=True):
    block_hashes: list[int]
    medium: str = _MEDIUM


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


class EventLog:
    """A router knows a prompt by its tokens and its adapter's name.

    So blocks with any other salt, or after an image, are left out. It would take them for hits.
    """

    def __init__(self) -> None:
        self._lora_names: dict[bytes, str | None] = {b"": None}  # By salt.
        self._stored: dict[bytes, int] = {}  # Each block's hash, by its name in the pool.
        self._events: list[Event] = []

    def note_attachment(self, attachment: Attachment) -> None:
        if isinstance(attachment, Adapter) and attachment.name:
            self._lora_names[attachment.digest] = attachment.name

    def stored(self, keys: BlockKeys, prefix: Int32Array, names: dict[int, bytes]) -> None:
        """Some of the prefix's full blocks, by their index, have these names in the pool."""
        end = min(keys.media, default=len(prefix)) // keys.block_size
        names = {at: name for at, name in names.items() if at < end and name not in self._stored}
        if not names or keys.salt not in self._lora_names:
            return
        full, size = keys.full(prefix), keys.block_size
        self._stored |= {name: _hash(full[index]) for index, name in names.items()}
        for _, run in groupby(enumerate(names), lambda each: each[1] - each[0]):
            first, *rest = (index for _, index in run)
            end = first + 1 + len(rest)
            self._events.append(
                BlockStored(
                    block_hashes=[*map(_hash, full[first:end])],
                    parent_block_hash=_hash(full[first - 1]) if first else None,
                    token_ids=prefix[first * size : end * size].tolist(),
                    block_size=size,
                    lora_name=self._lora_names[keys.salt],
                )
            )

    def removed(self, name: bytes) -> None:
        if (block_hash := self._stored.pop(name, None)) is None:
            return
        if self._events and isinstance(last := self._events[-1], BlockRemoved):
            last.block_hashes.append(block_hash)
        else:
            self._events.append(BlockRemoved([block_hash]))

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        return events


def _hash(key: bytes) -> int:
    return int.from_bytes(key[-8:])
