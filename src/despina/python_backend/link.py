"""A model process's connections to the server, with its open requests and BLS calls."""

import os
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from queue import SimpleQueue
from typing import Any

from despina.errors import DespinaError
from despina.protocol.messages import MessageReader, encode
from despina.python_backend import wire
from despina.python_backend.transfer import Transfer
from despina.python_backend.values import (
    InferenceResponse,
    TritonError,
    TritonModelException,
    unpack_response,
)


@dataclass(eq=False, slots=True)
class OpenRequest:
    """A request that the server has sent."""

    number: int
    wanted: set[str]
    cancelled: bool = False
    ended: bool = False
    held: InferenceResponse | None = None  # The only response, waiting for its final flag.


@dataclass(eq=False)
class Replies:
    """The responses so far to a BLS call that the model has made."""

    number: int
    parents: list[OpenRequest]  # It was made for one of these.
    streaming: bool
    received: list[InferenceResponse] = field(default_factory=list)
    ended: bool = False
    changed: threading.Condition = field(default_factory=threading.Condition)
    begun: Future[None] = field(default_factory=Future)

    def add(self, response: InferenceResponse | None, final: bool) -> None:
        with self.changed:
            if self.ended:
                return
            if response is not None:
                self.received.append(response)
            self.ended = final
            self.changed.notify_all()
            if not self.begun.done():
                self.begun.set_result(None)

    def wait_for(self, index: int) -> InferenceResponse | None:
        with self.changed:
            self.changed.wait_for(lambda: self.ended or index < len(self.received))
            return self.received[index] if index < len(self.received) else None


# The requests of the `execute` that this thread or task is in.
executing: ContextVar[list[OpenRequest] | None] = ContextVar("executing", default=None)


class Link:
    current: "Link"

    def __init__(self, sockets: list[socket.socket]) -> None:
        self._work, work_files, self._control, control_files = sockets
        self.transfer = Transfer(work_files, forwards=False)
        self._control_transfer = Transfer(control_files, forwards=False)
        self.lock = threading.RLock()  # Held from packing tensors until their message is sent.
        self.decoupled = self.serving = False
        self.model_dir = ""
        self._open: dict[int, OpenRequest] = {}
        self._newest = -1
        self._cancelled_early: set[int] = set()
        self._calls: dict[int, Replies] = {}
        self._numbers = count()
        self._deferred: SimpleQueue[Callable[[], None]] = SimpleQueue()
        for job in (self._read_control, self._run_deferred):
            threading.Thread(target=job, name="despina", daemon=True).start()

    def work(self) -> Iterator[wire.Work]:
        return _messages(self._work, wire.Work)

    def send(self, *messages: wire.Message) -> None:
        data = b"".join(map(encode, messages))
        with self.lock:
            try:
                self._work.sendall(data)
            except OSError:
                os._exit(0)  # The server has gone.

    def later(self, action: Callable[[], None]) -> None:
        """Defer an action to a thread. A finaliser needs this, as it may interrupt `send`."""
        self._deferred.put(action)

    def accept(self, number: int, wanted: set[str]) -> OpenRequest:
        with self.lock:
            state = self._open[number] = OpenRequest(
                number, wanted, number in self._cancelled_early
            )
            self._cancelled_early.discard(number)
            self._newest = number
        return state

    def end(self, state: OpenRequest) -> None:
        state.ended = True
        del self._open[state.number]

    def call(self, message: Callable[[int], wire.Message], *, streaming: bool) -> Replies:
        """Start a BLS call. From a model's own thread, all open requests count as its parents."""
        with self.lock:
            parents = executing.get() or list(self._open.values())
            replies = Replies(next(self._numbers), parents, streaming)
            # A single call after a cancellation may be cleaning up, so only streams are skipped.
            if streaming and _abandoned(replies):
                replies.add(None, final=True)
            else:
                packed = message(replies.number)
                self._calls[replies.number] = replies
                self.send(packed)
        return replies

    def query(self, action: str, *arguments: object) -> Any:
        token = executing.set(
            [OpenRequest(-1, set())]
        )  # So that no request's cancellation reaches it.
        try:
            replies = self.call(lambda n: wire.Query(n, action, [*arguments]), streaming=False)
        finally:
            executing.reset(token)
        response = replies.wait_for(0)
        assert response is not None
        if error := response.error():
            raise TritonModelException(error.message())
        return response._parameters.get("value")

    def cancel(self, replies: Replies) -> None:
        """A stream ends with no error, which would kill its reader's thread and hang the model."""
        with self.lock:
            if self._calls.pop(replies.number, None):
                self.send(wire.Cancel(replies.number))
        error = TritonError("The request was cancelled.", TritonError.CANCELLED)
        replies.add(None if replies.streaming else InferenceResponse(error=error), final=True)

    def _run_deferred(self) -> None:
        while True:
            try:
                self._deferred.get()()
            except Exception:
                traceback.print_exc()

    def _read_control(self) -> None:
        try:
            for message in _messages(self._control, wire.Control):
                match message:
                    case wire.Response():
                        self._on_response(message)
                    case wire.Cancel():
                        self._on_cancel(message.number)
                    case _:
                        self._on_device_memory(message)
        finally:
            os._exit(0)

    def _on_response(self, message: wire.Response) -> None:
        try:
            response = unpack_response(self._control_transfer, message)
        except (OSError, RuntimeError, ValueError, DespinaError) as error:
            response = InferenceResponse(error=TritonError(f"A tensor did not arrive: {error}"))
        if any(isinstance(each.data, wire.DeviceHandle) for each in message.outputs or ()):
            self.send(wire.Copied())
        find = self._calls.pop if message.final else self._calls.get
        if replies := find(message.number, None):
            replies.add(response, message.final)

    def _on_cancel(self, number: int) -> None:
        with self.lock:
            if state := self._open.get(number):
                state.cancelled = True
            elif number > self._newest:
                self._cancelled_early.add(number)
            calls = [each for each in list(self._calls.values()) if state in each.parents]
        for replies in filter(_abandoned, calls):
            self.cancel(replies)

    def _on_device_memory(self, message: wire.Release | wire.Fetch) -> None:
        from despina.python_backend import device

        if isinstance(message, wire.Release):
            del device.exported[message.token]
            return
        array = device.to_host(device.exported[message.token])
        with self.lock:
            self.send(wire.Response(message.number, [self.transfer.pack("", array)]))


def _abandoned(replies: Replies) -> bool:
    parents = replies.parents
    return any(p.cancelled for p in parents) and all(p.cancelled or p.ended for p in parents)


def _messages(connection: socket.socket, kind: Any) -> Iterator[Any]:
    reader = MessageReader[Any](kind)
    try:
        while data := connection.recv(2**16):
            yield from reader.feed(data)
    except ConnectionError:
        return
