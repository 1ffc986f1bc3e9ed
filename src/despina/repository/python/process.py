"""One process of a Python model, and the connections to it."""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any, Self

from despina.cluster.routing.watchdog import Watchdog
from despina.errors import DespinaError, Overloaded, error_with_code
from despina.protocol.messages import MessageReader, encode
from despina.protocol.tensors import Array
from despina.python_backend import wire
from despina.python_backend.transfer import Transfer
from despina.repository.device_tensor import DeviceTensor
from despina.repository.model import LONE_FINAL, InferResponse
from despina.repository.python.forks import ForkServer

Listener = Callable[[InferResponse], None]


class Channel:
    """Messages sent in one iteration of the event loop go out in one write."""

    def __init__(self, transport: asyncio.WriteTransport, files: socket.socket) -> None:
        self.transport, self.transfer = transport, Transfer(files, forwards=True)
        self._unsent: list[bytes] = []

    def send(self, message: wire.Message, *, at_once: bool = False) -> None:
        self._unsent.append(encode(message))
        if at_once:
            self._flush()
        elif len(self._unsent) == 1:
            asyncio.get_running_loop().call_soon(self._flush)

    def pack(self, tensors: dict[str, Any]) -> list[wire.WireTensor]:
        return [
            wire.WireTensor(name, each.datatype, each.shape, each.handle)
            if isinstance(each, DeviceTensor)
            else self.transfer.pack(name, each)
            for name, each in tensors.items()
        ]

    def close(self) -> None:
        self.transport.abort()
        self.transfer.close()

    def _flush(self) -> None:
        if self._unsent and not self.transport.is_closing():
            self.transport.write(b"".join(self._unsent))
        self._unsent.clear()


class Process(asyncio.Protocol):
    """Hands each `Response` to the listener for its number, and all else to `on_message`."""

    pid: int
    work: Channel
    control: Channel

    def __init__(self, name: str, forks: ForkServer) -> None:
        self.name, self._forks = name, forks
        self.on_message: Callable[[wire.FromModel], None] = lambda _: None
        self.on_lost: Callable[[], None] = lambda: None
        self.listeners: dict[int, Listener] = {}
        self.watchdog = Watchdog(0, is_busy=bool, on_hang=lambda: None)  # Until one is set.
        self._numbers = count()
        self._reader = MessageReader[wire.FromModel](wire.FromModel)
        self._loop = asyncio.get_running_loop()
        self._ending: asyncio.Task[str] | None = None

    @classmethod
    async def start(cls, name: str, forks: ForkServer) -> Self:
        process, loop = cls(name, forks), asyncio.get_running_loop()
        with ExitStack() as on_failure:
            with ExitStack() as handed_over:
                ours, theirs = [], []
                for kind in [socket.SOCK_STREAM, socket.SOCK_SEQPACKET] * 2:
                    near, far = socket.socketpair(type=kind)
                    ours.append(on_failure.enter_context(near))
                    theirs.append(handed_over.enter_context(far))
                process.pid = await forks.fork(theirs)
            control, _ = await loop.create_connection(asyncio.Protocol, sock=ours[2])
            on_failure.callback(control.abort)
            process.control, process._work_files = Channel(control, ours[3]), ours[1]
            await loop.create_connection(lambda: process, sock=ours[0])
            on_failure.pop_all()
        return process

    def listen(self, listener: Listener) -> int:
        self.listeners[number := next(self._numbers)] = listener
        return number

    async def ask(self, action: str, *arguments: object) -> Any:
        answer = await self._answer(self.work, lambda n: wire.Query(n, action, [*arguments]))
        return (answer.parameters or {})["value"]

    async def raise_if_ended(self) -> None:
        if self._ending:
            raise DespinaError(await asyncio.shield(self._ending))

    def end(self, cause: str | None = None) -> asyncio.Task[str]:
        """Kill it, and fail whatever waits for it. The task says how it ended."""
        if self._ending is None:
            self._ending = self._loop.create_task(self._end(cause))
            self.watchdog.stop()
            self.work.close()
            self.control.close()
            self.on_lost()
        return self._ending

    def unpack(self, tensors: list[wire.WireTensor]) -> dict[str, Any]:
        return {
            each.name: self._device_tensor(each, each.data.token)
            if isinstance(each.data, wire.DeviceHandle)
            else self.work.transfer.unpack(each)
            for each in tensors
        }

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._work_files: socket.socket
        self.work = Channel(transport, self._work_files)  # type: ignore[arg-type]

    def data_received(self, data: bytes) -> None:
        self.watchdog.heard = True
        for message in self._reader.feed(data):
            if not isinstance(message, wire.Response):
                self.on_message(message)
                continue
            response = LONE_FINAL
            if message.error:
                response = InferResponse({}, message.final, error=error_with_code(*message.error))
            elif message.outputs is not None:
                try:
                    outputs = self.unpack(message.outputs)
                    response = InferResponse(outputs, message.final, message.parameters)
                except Overloaded as error:
                    response = InferResponse({}, message.final, error=Overloaded(str(error)))
            find = self.listeners.pop if message.final else self.listeners.get
            if listener := find(message.number, None):
                listener(response)

    def connection_lost(self, exc: Exception | None) -> None:
        self.end()

    async def _end(self, cause: str | None) -> str:
        code = await self._forks.end(self.pid)
        if cause is None and code is not None and code < 0:
            cause = f"died of signal {-code} ({signal.strsignal(-code)})"
        how = f"The process of '{self.name}' {cause or f'exited with status {code}'}."
        while self.listeners:
            self.listeners.popitem()[1](InferResponse({}, final=True, error=DespinaError(how)))
        return how

    async def _answer(
        self, channel: Channel, question: Callable[[int], wire.Message]
    ) -> InferResponse:
        await self.raise_if_ended()
        answers = asyncio.Queue[InferResponse]()
        channel.send(question(self.listen(answers.put_nowait)))
        answer = await answers.get()
        if answer.error:
            raise answer.error
        return answer

    def _device_tensor(self, tensor: wire.WireTensor, token: int) -> DeviceTensor:
        async def fetch() -> Array:
            return (await self._answer(self.control, lambda n: wire.Fetch(n, token))).outputs[""]

        def release() -> None:  # From whichever thread collects the garbage.
            self._loop.call_soon_threadsafe(partial(self.control.send, wire.Release(token)))

        return DeviceTensor(tensor, fetch, release)
