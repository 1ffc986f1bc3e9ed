"""Sending to a client without ever waiting for it."""

import socket
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress


class Outbox:
    """What the socket cannot take at once is left to a thread, and later messages queue behind it.

    A failure shuts the socket down, so that the next read finds that the client has left.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection  # In blocking mode.
        self._sender = ThreadPoolExecutor(1, "outbox")
        self._last: Future[None] | None = None

    def send(self, data: bytes) -> None:
        sent = 0
        if self._last is None or self._last.done():
            with suppress(OSError):  # The thread meets the same failure, if it lasts.
                sent = self._connection.send(data, socket.MSG_DONTWAIT)
        if sent < len(data):
            self._last = self._sender.submit(self._send_all, memoryview(data)[sent:])

    def close(self) -> None:
        self._shut_down()
        self._sender.shutdown(cancel_futures=True)
        self._connection.close()

    def _send_all(self, data: memoryview) -> None:
        try:
            self._connection.sendall(data)
        except OSError:
            self._shut_down()

    def _shut_down(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
