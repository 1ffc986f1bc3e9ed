"""Carrying out fetches, on rank 0. Each other engine has a thread, so none holds up the rest."""

import logging
import select
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

import msgspec

from despina.engine.cache.handoff import wire
from despina.engine.cache.handoff.readers import TIMEOUT_S
from despina.engine.cache.handoff.site import Site
from despina.engine.cache.leases import Fetch
from despina.engine.inbox import Inbox
from despina.protocol import peers
from despina.protocol.messages import Address

logger = logging.getLogger(__name__)

Report = Callable[[Fetch, float | None], None]  # The seconds that it took, or None if it failed.


class Fetcher:
    def __init__(self, site: Site, followers: list[Address], report: Report) -> None:
        self._site, self._followers, self._report = site, followers, report
        self._inboxes: dict[Address, Inbox[Fetch]] = {}
        self._lock = threading.Lock()

    def start(self, fetch: Fetch) -> None:
        """No step that is under way may touch the blocks that it will write."""
        assert fetch.ticket
        source = Address(fetch.ticket.host, fetch.ticket.port)
        with self._lock:
            if source not in self._inboxes:
                self._inboxes[source] = Inbox()
                threading.Thread(target=partial(self._serve, source), daemon=True).start()
            self._inboxes[source].put(fetch)

    def _serve(self, source: Address) -> None:
        """Until the other engine is gone. Its memory is not free while it is mapped here."""
        self._site.memory.enter_thread()
        inbox = self._inboxes[source]
        with closing(_Link(source, self._site, self._followers)) as link:
            while True:
                for fetch in inbox.take():
                    self._report(fetch, self._attempt(link, fetch))
                if not link.wait(inbox):
                    with self._lock:
                        if inbox.empty:
                            self._inboxes.pop(source).close()
                            return

    def _attempt(self, link: "_Link", fetch: Fetch) -> float | None:
        began = time.perf_counter()
        try:
            failure = link.fetch(fetch)
        except Exception as error:
            link.close()
            failure = str(error) or type(error).__name__
        if not failure:
            return time.perf_counter() - began
        if fetch.missing:
            logger.warning("A prompt is computed again: from %s, %s.", link.source, failure)
        return None


class _Link:
    def __init__(self, source: Address, site: Site, followers: list[Address]) -> None:
        self.source, self._site, self._addresses = source, site, followers
        self._resources = ExitStack()
        self._channel: peers.Channel | None = None

    def wait(self, inbox: Inbox[Fetch]) -> bool:
        """For work. False if there is no connection, or it has ended."""
        if self._channel:
            poll = select.poll()
            for each in (inbox, self._channel.socket):
                poll.register(each, select.POLLIN)
            if self._channel.socket.fileno() in dict(poll.poll()):
                self.close()
        return self._channel is not None

    def fetch(self, fetch: Fetch) -> str:
        """What kept it from working, if that leaves the link sound."""
        channel = self._channel or self._connect()
        assert fetch.ticket
        channel.send(wire.Claim(fetch.ticket.lease))
        grant: wire.Grant = channel.receive(wire.Grant)
        failure = ""
        if grant.blocks is None:
            return "its lease has expired or was used"
        if grant.identity != self._site.identity:
            failure = "its KV is of other weights, or another drafter, device, precision or TP size"
        elif fetch.missing and len(grant.blocks) != len(fetch.blocks):
            failure = "its lease is for another prompt"
        elif fetch.missing:
            theirs, ours = ([x[at] for at in fetch.missing] for x in (grant.blocks, fetch.blocks))
            self._pull(wire.Pull([self._located(each) for each in grant.sources], theirs, ours))
        channel.send(wire.Done())
        channel.receive(wire.Outcome)
        return failure

    def close(self) -> None:
        self._resources.close()
        self._channel = None

    def _connect(self) -> peers.Channel:
        self._channel, *self._followers = (
            self._resources.enter_context(closing(peers.dial(address)))
            for address in (self.source, *self._addresses)
        )
        self._channel.socket.settimeout(TIMEOUT_S)
        self._readers = self._resources.enter_context(closing(self._site.readers()))
        return self._channel

    def _pull(self, order: wire.Pull) -> None:
        for follower in self._followers:
            follower.send(order)
        try:
            self._readers.pull(order)
        finally:  # The blocks may be given away only when no rank writes to them any more.
            outcomes = [follower.receive(wire.Outcome) for follower in self._followers]
        if failures := [each.failure for each in outcomes if each.failure]:
            raise OSError(failures[0])

    def _located(self, source: wire.Source) -> wire.Source:
        host, port = source.address
        return msgspec.structs.replace(source, address=Address(host or self.source.host, port))
