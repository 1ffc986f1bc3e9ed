"""Rank 0's loop: it serves its clients' sockets, and sleeps when there is nothing to do."""

import select
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from despina.engine.cache.handoff.fetcher import Fetcher
from despina.engine.cache.handoff.site import Site
from despina.engine.cache.leases import Fetch
from despina.engine.control.controller import Controller
from despina.engine.engine import Engine
from despina.engine.inbox import Inbox
from despina.engine.rank.intake import Intake
from despina.engine.rank.outbox import Outbox
from despina.engine.rank.publisher import Publisher
from despina.engine.schedule.grammar import Compiler
from despina.protocol.control import Done
from despina.protocol.messages import (
    Address,
    ForIntake,
    FromEngine,
    Keep,
    MessageReader,
    Ready,
    StepOutput,
    ToEngine,
    encode,
)

_READ_BYTES = 2**20
_STATS_EVERY_S = 0.1  # For the clients that have no outputs.
_SEND_TIMEOUT_S = 10  # A client from afar that reads nothing for this long is dropped.


class Service:
    """A client is known by its socket's descriptor. Other threads reach it through its inbox."""

    def __init__(
        self,
        engine: Engine,
        controller: Controller,
        site: Site,
        followers: list[Address],
        publisher: Publisher | None,
    ) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self._controller, controller.clients = controller, self
        self._publisher = publisher
        self._events = self._scheduler.cache.log_events() if publisher else None
        self._sockets: dict[int, socket.socket] = {}
        self._readers: dict[int, MessageReader[ToEngine]] = {}
        self._outboxes: dict[int, Outbox] = {}
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._inbox = Inbox[Callable[[], object]]()
        self._intakes: dict[int, Intake] = {}
        self._compiler = Compiler(engine.info.vocab_size)
        self._poll = select.poll()
        self._poll.register(self._inbox, select.POLLIN)
        self._fetcher = Fetcher(site, followers, self._fetched)
        leases = self._scheduler.cache.leases
        site.claim = leases.claim
        site.end_claim = lambda blocks: self._inbox.put(partial(leases.end, blocks))

    def attach(self, client: socket.socket) -> None:
        """From any thread."""
        client.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_TIMEOUT_S, 0)
        )
        self._inbox.put(partial(self._add, client))

    def run(self, supervisor: socket.socket) -> None:
        """Until the supervisor, who is the first client, has left."""
        engine, first = self._engine, supervisor.fileno()
        self._add(supervisor)
        all_told = 0.0
        while first in self._sockets:
            if self._controller.pending:
                self._controller.proceed()
            outputs = engine.advance()
            while engine.due_fetches:
                self._fetcher.start(engine.due_fetches.pop(0))
            stats, now = self._scheduler.stats, time.monotonic()
            if tells_all := outputs is None or now > all_told + _STATS_EVERY_S:
                all_told = now
            for client in self._sockets if tells_all else outputs or ():
                self._tell(client, (outputs or {}).get(client) or StepOutput(stats))
            if self._publisher and self._events and (events := self._events.take()):
                self._publisher.publish(events)
            engine.await_next_step()
            for descriptor, _ in self._poll.poll(None if outputs is None else 0):
                if descriptor in self._sockets:
                    self._receive(descriptor)
                else:
                    for action in self._inbox.take():
                        action()

    def tell_all(self, message: FromEngine) -> None:
        for client in self._sockets:
            self._tell(client, message)

    def show_life(self) -> None:
        """For the clients' watchdogs, while a command keeps the loop from turning."""
        self.tell_all(StepOutput(self._scheduler.stats))

    def hold_requests(self, holds: bool) -> None:
        for intake in self._intakes.values():
            intake.hold(holds)

    def revoke_leases(self) -> None:
        for client in self._sockets:
            self._scheduler.cache.leases.revoke(client)

    def _fetched(self, fetch: Fetch, seconds: float | None) -> None:
        self._inbox.put(partial(self._scheduler.finish_fetch, fetch, seconds))

    def _add(self, connection: socket.socket) -> None:
        client = connection.fileno()
        self._sockets[client], self._readers[client] = connection, MessageReader(ToEngine)
        self._outboxes[client] = Outbox(connection)
        tell = partial(self._tell, client)
        self._intakes[client] = Intake(self._engine, client, self._compiler, self._inbox.put, tell)
        self._poll.register(client, select.POLLIN)
        self._tell(client, self._controller.state)
        self._tell(client, Ready(self._engine.info))

    def _receive(self, client: int) -> None:
        size, intake = 0, self._intakes[client]
        with suppress(OSError):
            size = self._sockets[client].recv_into(self._buffer)
        if not size:
            self._intakes.pop(client).close()
            self._poll.unregister(client)
            self._outboxes.pop(client).close()
            del self._sockets[client], self._readers[client]
            return
        for message in self._readers[client].feed(bytes(self._buffer[:size])):
            if self._events and isinstance(message, Keep):
                self._events.note_attachment(message.attachment)
            if isinstance(message, ForIntake):
                intake.take(message)
            else:
                answer = partial(self._answer, self._outboxes[client])
                self._controller.take(message.command, answer)

    def _answer(self, outbox: Outbox, done: Done) -> None:
        if outbox in self._outboxes.values():  # Its client may have left.
            outbox.send(encode(done))

    def _tell(self, client: int, message: FromEngine) -> None:
        self._outboxes[client].send(encode(message))
