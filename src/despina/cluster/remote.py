"""A worker that some other process keeps running."""

import asyncio
import http.client
import json
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from itertools import count

from despina.cluster import wire
from despina.cluster.client import EngineClient
from despina.errors import StartupError
from despina.messages import Address, Attach

GATE_ROUTE = "/despina/gate"


class Remote:
    """Found by its gate, or by its URL, which tells where that is."""

    introduction: wire.Introduction  # The first.

    def __init__(self, address: Address, *, is_url: bool, wants_tokenizer: bool) -> None:
        self._address, self._is_url = address, is_url
        self._wants_tokenizer, self._met = wants_tokenizer, False

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[EngineClient]:
        """Waits for as long as it takes."""
        for attempt in count():
            try:
                connection, engine = await self._attach()
                break
            except (OSError, http.client.HTTPException):
                await wire.pause(attempt)
        client = EngineClient(engine)
        try:
            await client.connect(connection)
            yield client
        finally:
            client.close()

    async def _attach(self) -> tuple[socket.socket, Address]:
        host, port = self._address
        if self._is_url:
            port = await asyncio.to_thread(self._gate_port)
        with await wire.dial(Address(host, port)) as gate:
            await wire.send(gate, wire.Ask(self._wants_tokenizer and not self._met))
            introduction = await wire.receive(gate, wire.Introduction)
        if not self._met:
            self.introduction, self._met = introduction, True
        connection = await wire.dial(engine := Address(host, introduction.engine_port))
        await wire.send(connection, Attach())
        return connection, engine

    def _gate_port(self) -> int:
        with closing(http.client.HTTPConnection(*self._address, timeout=10)) as connection:
            connection.request("GET", GATE_ROUTE)
            body = connection.getresponse().read(1024)
        try:
            return range(2**16)[json.loads(body)["port"]]  # type: ignore[no-any-return]
        except (ValueError, LookupError, TypeError):
            raise StartupError(
                f"The server at {self._address} is not a despina worker. Start it with `despina "
                "trtllm-serve MODEL`, or correct the url."
            ) from None
