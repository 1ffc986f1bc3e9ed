"""What a rank does for the other processes of a hand-off, each in a thread of its own."""

import logging
import select
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

from despina.engine.cache.handoff import nixl, wire
from despina.engine.cache.handoff.memory import CacheMemory, run_offsets
from despina.engine.cache.handoff.readers import Readers
from despina.protocol import peers
from despina.protocol.settings import KvTransport

logger = logging.getLogger(__name__)


@dataclass
class Site:
    """A rank's KV. Rank 0 fills in the rest."""

    memory: CacheMemory
    heads: range
    identity: bytes
    transport: KvTransport
    sources: list[wire.Source] = field(default_factory=list)
    claim: Callable[[bytes], list[int] | None] = lambda _: None
    end_claim: Callable[[list[int]], None] = lambda _: None

    def readers(self) -> Readers:
        return Readers(self.memory, self.heads, self.transport)

    def serve(self, channel: peers.Channel, first: wire.ToSource) -> None:
        """Until the peer leaves, which ends its claim and closes all that was mapped for it."""
        self.memory.enter_thread()
        with closing(channel), closing(_Visit(self, channel)) as visit, suppress(OSError):
            visit.answer(first)
            while True:
                visit.answer(channel.receive(wire.ToSource))


class _Visit:
    def __init__(self, site: Site, channel: peers.Channel) -> None:
        self._site, self._channel = site, channel
        self._claimed: list[int] | None = None
        self._resources = ExitStack()
        self._readers = self._resources.enter_context(closing(site.readers()))

    def answer(self, message: wire.ToSource) -> None:
        site, channel = self._site, self._channel
        match message:
            case wire.Claim(lease):
                self._end_claim()
                self._claimed = site.claim(lease)
                channel.send(wire.Grant(self._claimed, site.sources, site.identity))
            case wire.Done():
                self._end_claim()
                channel.send(wire.Outcome())
            case wire.Pull():
                channel.send(self._pull(message))
            case wire.Describe():
                channel.send(site.memory.describe())
            case wire.Send(blocks, first_head, num_heads):
                memory, size = site.memory, num_heads * site.memory.layout.page_bytes
                runs = memory.address + run_offsets(memory.layout, blocks, first_head, num_heads)
                for some, places, room in memory.staged(runs, size):
                    memory.copy(some, places, size)
                    channel.socket.sendall(room)
            case wire.MeetNixl():
                channel.send(self._introduce())
            case wire.DriveNixl():
                poll = select.poll()
                poll.register(channel.socket, select.POLLIN)
                self._agent.drive(until=lambda: poll.poll(0))

    def close(self) -> None:
        self._resources.close()
        self._end_claim()

    def _pull(self, order: wire.Pull) -> wire.Outcome:
        try:
            self._readers.pull(order)
        except OSError as error:
            self._readers.close()
            return wire.Outcome(str(error) or type(error).__name__)
        return wire.Outcome()

    def _introduce(self) -> wire.NixlAgent:
        try:
            self._agent = self._resources.enter_context(closing(nixl.Agent(self._site.memory)))
        except OSError as error:
            logger.debug("%s.", error)
            return wire.NixlAgent(b"", 0, None)
        return self._agent.introduction()

    def _end_claim(self) -> None:
        if self._claimed:
            self._site.end_claim(self._claimed)
        self._claimed = None
