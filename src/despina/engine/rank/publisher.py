"""Publishing KV events over ZeroMQ, in vLLM's frames: a topic, a sequence number and a batch."""

import re
import threading
import time
from collections import deque
from itertools import count
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

from despina.engine.cache.events import AllBlocksCleared, Event
from despina.errors import StartupError

if TYPE_CHECKING:
    import zmq

_Count = Annotated[int, msgspec.Meta(ge=0, le=10**9)]

_END_OF_REPLAY = b"", (-1).to_bytes(8, signed=True), b""
_TCP_ENDPOINT = re.compile(r"(tcp://.*):([1-9]\d{0,4})")


class _Config(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's keys and defaults."""

    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] | None = None
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    buffer_steps: _Count = 10_000
    hwm: _Count = 100_000
    max_queue_size: _Count = 100_000  # ZeroMQ's is the only queue here, and `hwm` limits that.
    topic: str = ""


def open_publisher(given: dict[str, Any] | None, worker_index: int) -> "Publisher | None":
    """None if events are off. Raises `StartupError`."""
    try:
        config = msgspec.convert(given or {}, _Config, strict=False)
    except msgspec.ValidationError as error:
        keys = ", ".join(_Config.__struct_fields__)
        raise StartupError(f"--kv-events-config is wrong: {error}. Its keys are {keys}.") from None
    is_on = config.enable_kv_cache_events and config.publisher != "null"
    return Publisher(config, worker_index) if is_on else None


class Publisher:
    """It never waits: a subscriber that is too far behind misses batches, and may ask for them."""

    def __init__(self, config: _Config, worker_index: int) -> None:
        try:
            import zmq
        except ImportError:
            raise StartupError(
                "--kv-events-config needs pyzmq. Install it, or despina's extra kv-events."
            ) from None
        self._topic, self._worker_index = config.topic.encode(), worker_index
        self._numbers = count()
        self._kept = deque[tuple[int, bytes]](
            maxlen=config.buffer_steps if config.replay_endpoint else 0
        )
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        self._socket = context.socket(zmq.PUB)
        self._socket.sndhwm = config.hwm
        try:
            endpoint = _offset(config.endpoint, worker_index)
            listens = any(each in endpoint for each in ("*", "::", "ipc://"))
            (self._socket.bind if listens else self._socket.connect)(endpoint)
            if config.replay_endpoint:
                replay = context.socket(zmq.ROUTER)
                replay.sndhwm = 2 * (config.buffer_steps + 1)  # Reads are acknowledged late.
                replay.bind(endpoint := _offset(config.replay_endpoint, worker_index))
                threading.Thread(target=self._replay, args=[replay], daemon=True).start()
        except zmq.ZMQError as error:
            raise StartupError(
                f"KV events cannot use {endpoint}: {zmq.strerror(error.errno or 0)}. Give "
                "--kv-events-config another, such as tcp://*:5557."
            ) from None

    def publish(self, events: list[Event]) -> None:
        if not (number := next(self._numbers)):
            # The engine may have restarted. Sent any sooner, this would find no subscriber yet.
            events = [AllBlocksCleared(), *events]
        batch = msgspec.msgpack.encode((time.time(), events, self._worker_index))
        self._kept.append((number, batch))
        self._socket.send_multipart((self._topic, number.to_bytes(8), batch))

    def _replay(self, socket: "zmq.Socket[bytes]") -> None:
        """A request is the number of the first batch that is wanted."""
        while True:
            *sender, first = socket.recv_multipart()
            wanted = int.from_bytes(first[:8])
            for number, batch in self._kept.copy():
                if number >= wanted:
                    socket.send_multipart((*sender, self._topic, number.to_bytes(8), batch))
            socket.send_multipart((*sender, *_END_OF_REPLAY))


def _offset(endpoint: str, worker_index: int) -> str:
    """Each worker has the next port, as each of vLLM's data-parallel ranks does."""
    if found := _TCP_ENDPOINT.fullmatch(endpoint):
        return f"{found[1]}:{int(found[2]) + worker_index}"
    return f"{endpoint}_dp{worker_index}" if worker_index and "ipc://" in endpoint else endpoint
