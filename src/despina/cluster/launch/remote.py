"""A worker that some other process keeps running."""

import json
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count

import aiohttp

from despina.cluster.launch import wire
from despina.cluster.routing.client import EngineClient
from despina.errors import StartupError
from despina.protocol import peers
from despina.protocol.messages import Address, Attach

RENDEZVOUS_ROUTE = "/despina/gate"


def rendezvous_key() -> str:
    """A key for the rendezvous route alone, used in place of the API key."""
    return peers.sign(b"gate").hex()


class Remote:
    """Reached at its rendezvous, or at an HTTP URL that gives the rendezvous's port."""

    info: wire.WorkerInfo  # The first.

    def __init__(
        self, address: Address, watchdog_s: float, *, is_url: bool, wants_tokenizer: bool
    ) -> None:
        self._address, self._watchdog_s, self._is_url = address, watchdog_s, is_url
        self._wants_tokenizer, self._met = wants_tokenizer, False

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[EngineClient]:
        """Waits for as long as it takes."""
        for attempt in count():
            try:
                connection, engine = await self._attach()
                break
            except (OSError, aiohttp.ClientError):
                await wire.pause(attempt)
        client = EngineClient(engine, self._watchdog_s)
        try:
            await client.connect(connection)
            yield client
        finally:
            client.close()

    async def _attach(self) -> tuple[socket.socket, Address]:
        host, port = self._address
        if self._is_url:
            port = await self._rendezvous_port()
        with await wire.dial(Address(host, port)) as rendezvous:
            await wire.send(rendezvous, wire.Ask(self._wants_tokenizer and not self._met))
            info = await wire.receive(rendezvous, wire.WorkerInfo)
        if not self._met:
            self.info, self._met = info, True
        connection = await wire.dial(engine := Address(host, info.engine_port))
        await wire.send(connection, Attach())
        return connection, engine

    async def _rendezvous_port(self) -> int:
        try:
            body = await self._ask_for_rendezvous("http")
        except aiohttp.ClientError:
            body = await self._ask_for_rendezvous("https")
        try:
            return range(2**16)[json.loads(body)["port"]]  # type: ignore[no-any-return]
        except (ValueError, LookupError, TypeError):
            raise StartupError(
                f"The server at {self._address} is not a despina worker. Start it with `despina "
                "trtllm-serve MODEL` and the same cluster secret, or correct the url."
            ) from None

    async def _ask_for_rendezvous(self, scheme: str) -> bytes:
        """The certificate is not checked: the rendezvous must prove that it has the secret."""
        url = f"{scheme}://{self._address}{RENDEZVOUS_ROUTE}"
        headers = {"Authorization": f"Bearer {rendezvous_key()}"}
        async with (
            aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(10)) as http,
            http.get(url, ssl=False, allow_redirects=False) as reply,
        ):
            return await reply.content.read(1024)
