"""What is said in a hand-off. Each message that has an answer names it."""

import msgspec

from despina.protocol.messages import Address


class Source(msgspec.Struct, frozen=True):
    """A rank, and the KV heads that it holds. No host means that of its rank 0."""

    address: Address
    first_head: int
    num_heads: int


class Claim(msgspec.Struct, tag=True):
    """-> `Grant`. The blocks stay as they are until `Done`, or until the connection ends."""

    lease: bytes


class Grant(msgspec.Struct):
    blocks: list[int] | None  # None if the lease is gone.
    sources: list[Source]
    identity: bytes  # Of the weights and the layout of the KV.


class Done(msgspec.Struct, tag=True):
    """-> `Outcome`, which shows that the other side held still until now."""


class Pull(msgspec.Struct, tag=True):
    """-> `Outcome`. From a rank 0 to each rank of its own engine."""

    sources: list[Source]
    theirs: list[int]
    ours: list[int]


class Outcome(msgspec.Struct):
    failure: str = ""


class Describe(msgspec.Struct, tag=True):
    """-> `Description`"""


class Layout(msgspec.Struct, frozen=True):
    """A cache is [plane, block, part, head, page]. The parts are keys and values, or just one."""

    planes: int
    blocks: int
    parts: int
    heads: int
    page_bytes: int


class Description(msgspec.Struct):
    layout: Layout
    machine: str
    handle: bytes  # By which a process on that machine can map the cache. Empty if none can.
    offset: int


class Send(msgspec.Struct, tag=True):
    """-> the bytes of those pages, in the cache's order."""

    blocks: list[int]
    first_head: int  # Counted within that rank.
    num_heads: int


class MeetNixl(msgspec.Struct, tag=True):
    """-> `NixlAgent`"""


class NixlAgent(msgspec.Struct):
    metadata: bytes  # Empty if NIXL does not work there.
    address: int
    gpu: int | None


class DriveNixl(msgspec.Struct, tag=True):
    """NIXL may need the sender's help, which it gives until the next message."""


class RestNixl(msgspec.Struct, tag=True):
    pass


ToSource = Claim | Done | Pull | Describe | Send | MeetNixl | DriveNixl | RestNixl
