"""The server's end of the fork server."""

import asyncio
import socket
import subprocess
import sys
import threading

from despina.errors import Unavailable


class ForkServer:
    """Starts when first needed. It and all its processes end when this process does."""

    def __init__(
        self, python: str = sys.executable, variables: dict[str, str] | None = None
    ) -> None:
        self._python, self._variables = python, variables
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    async def fork(self, sockets: list[socket.socket]) -> int:
        return await asyncio.to_thread(self._fork, [each.fileno() for each in sockets])

    async def end(self, pid: int) -> int | None:
        """Kill the process if it lives. Gives its exit code, negative for a signal, if known."""
        try:
            return await asyncio.to_thread(self._end, pid)
        except RuntimeError:  # No thread could be started.
            return self._end(pid)

    def close(self) -> None:
        with self._lock:
            if self._process:
                self._socket.close()
                self._process.wait()

    def _fork(self, descriptors: list[int]) -> int:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            try:
                socket.send_fds(self._socket, [b"fork"], descriptors)
                pid = int(self._socket.recv(64))
            except (OSError, ValueError):
                pid = 0
            if not pid:
                raise Unavailable("No process could be started. See the server's log.")
            self._children.add(pid)
            return pid

    def _end(self, pid: int) -> int | None:
        with self._lock:
            try:
                self._children.remove(pid)
                self._socket.send(b"end %d" % pid)
                return int(self._socket.recv(64))
            except (KeyError, OSError, ValueError):
                return None  # It went with an earlier fork server.

    def _start(self) -> None:
        self._children: set[int] = set()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [self._python, "-P", "-m", "despina.python_backend", str(theirs.fileno())],
                env=self._variables,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # A terminal's Ctrl-C must reach only the server.
            )
