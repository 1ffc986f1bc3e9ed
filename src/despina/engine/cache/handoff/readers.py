"""One rank reading the KV of another engine's ranks: by mapping it, by NIXL, or by TCP."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing

from despina.engine.cache.handoff import nixl, wire
from despina.engine.cache.handoff.memory import Addresses, CacheMemory, run_offsets, this_machine
from despina.protocol import peers
from despina.protocol.messages import Address
from despina.protocol.settings import KvTransport

logger = logging.getLogger(__name__)

TIMEOUT_S = 30.0  # For any one answer.

Read = Callable[[wire.Send, Addresses, int], None]  # What to read, where to, and each run's size.


class Readers:
    """Connections to the ranks of one other engine, made as they are needed. For one thread."""

    def __init__(self, memory: CacheMemory, heads: range, transport: KvTransport) -> None:
        self._memory, self._heads, self._transport = memory, heads, transport
        self._resources = ExitStack()
        self._reads: dict[Address, Read] = {}

    def pull(self, order: wire.Pull) -> None:
        """Nothing is written after this has returned, or after `close` if it raised `OSError`."""
        layout, head = self._memory.layout, self._heads.start
        while head < self._heads.stop:
            source = next(s for s in order.sources if 0 <= head - s.first_head < s.num_heads)
            count = min(self._heads.stop, source.first_head + source.num_heads) - head
            if source.address not in self._reads:
                self._reads[source.address] = self._connect(source.address)
            targets = run_offsets(layout, order.ours, head - self._heads.start, count)
            wanted = wire.Send(order.theirs, head - source.first_head, count)
            self._reads[source.address](
                wanted, self._memory.address + targets, count * layout.page_bytes
            )
            head += count

    def close(self) -> None:
        self._reads.clear()
        self._resources.close()

    def _connect(self, address: Address) -> Read:
        channel = self._resources.enter_context(closing(peers.dial(address)))
        channel.socket.settimeout(TIMEOUT_S)
        channel.send(wire.Describe())
        other = channel.receive(wire.Description)
        ways = {"direct": self._direct, "nixl": self._by_nixl, "tcp": self._by_tcp}
        *better, last = ways if self._transport == "auto" else [self._transport]
        for name in (*better, last):
            try:
                read = ways[name](channel, other)
                break
            except OSError as error:
                if name == last:
                    raise
                logger.debug("KV from %s cannot come by %s: %s.", address, name, error)
        logger.info("KV from %s comes by %s.", address, "mapping" if name == "direct" else name)
        return read

    def _direct(self, channel: peers.Channel, other: wire.Description) -> Read:
        if other.machine != this_machine():
            raise OSError("it is on another machine")
        base = self._resources.enter_context(self._memory.mapped(other))

        def read(wanted: wire.Send, targets: Addresses, size: int) -> None:
            self._memory.copy(base + _offsets(other, wanted), targets, size)

        return read

    def _by_nixl(self, channel: peers.Channel, other: wire.Description) -> Read:
        agent = self._resources.enter_context(closing(nixl.Agent(self._memory)))
        channel.send(wire.MeetNixl())
        if not (introduction := channel.receive(wire.NixlAgent)).metadata:
            raise OSError("NIXL cannot be used on the other machine")
        agent.meet(introduction)

        def read(wanted: wire.Send, targets: Addresses, size: int) -> None:
            channel.send(wire.DriveNixl())
            agent.read(_offsets(other, wanted), targets, size, TIMEOUT_S)
            channel.send(wire.RestNixl())

        return read

    def _by_tcp(self, channel: peers.Channel, other: wire.Description) -> Read:
        def read(wanted: wire.Send, targets: Addresses, size: int) -> None:
            channel.send(wanted)
            for some, places, room in self._memory.staged(targets, size):
                channel.read_into(room)
                self._memory.copy(places, some, size)

        return read


def _offsets(other: wire.Description, wanted: wire.Send) -> Addresses:
    return run_offsets(other.layout, wanted.blocks, wanted.first_head, wanted.num_heads)
