"""The engine's process: it serves its clients' sockets, and sleeps when they ask for nothing."""

import gc
import select
import socket
from contextlib import suppress
from pathlib import Path

from despina.engine.engine import Engine
from despina.engine.startup import start_engine
from despina.errors import StartupError
from despina.messages import (
    Failed,
    FromEngine,
    MessageReader,
    Ready,
    StepOutput,
    Submit,
    ToEngine,
    encode,
)
from despina.settings import EngineSettings

_READ_BYTES = 2**20


class Service:
    """A client is known by its socket's descriptor."""

    def __init__(self, clients: list[socket.socket]) -> None:
        self._sockets = {client.fileno(): client for client in clients}
        self._readers = {client: MessageReader[ToEngine](ToEngine) for client in self._sockets}
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._poll = select.poll()
        for client in self._sockets:
            self._poll.register(client, select.POLLIN)

    def run(self, checkpoint: Path, settings: EngineSettings) -> None:
        """Until every client has left."""
        try:
            engine = start_engine(checkpoint, settings, self._tell_all)
        except StartupError as error:
            self._tell_all(Failed(str(error)))
            return
        gc.freeze()  # Or each full collection would stall a step to walk PyTorch's modules.
        self._tell_all(Ready(engine.info))
        while self._sockets:
            if not engine.idle:
                news = engine.advance()
                stats = engine.scheduler.stats
                for client in self._sockets if engine.idle or not news else news:
                    self._tell(client, news.get(client) or StepOutput(stats))
            for client, _ in self._poll.poll(None if engine.idle else 0):
                self._receive(engine, client)
                if engine.idle:  # It was a cancellation, and no step will follow to tell of it.
                    self._tell_all(StepOutput(engine.scheduler.stats))

    def _receive(self, engine: Engine, client: int) -> None:
        size = 0
        with suppress(ConnectionError):
            size = self._sockets[client].recv_into(self._buffer)
        if not size:
            engine.scheduler.cancel(client)
            self._poll.unregister(client)
            self._sockets.pop(client).close()
        for message in self._readers[client].feed(bytes(self._buffer[:size])):
            if isinstance(message, Submit):
                engine.scheduler.submit(client, message.first_id, message.request)
            else:
                engine.scheduler.cancel(client, message.ids)

    def _tell(self, client: int, message: FromEngine) -> None:
        with suppress(ConnectionError):  # The next read finds that it has left.
            self._sockets[client].sendall(encode(message))

    def _tell_all(self, message: FromEngine) -> None:
        for client in self._sockets:
            self._tell(client, message)
