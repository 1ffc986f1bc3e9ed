"""A request to a Python model, from its arrival to its last response."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable

from despina.errors import Cancelled, DespinaError
from despina.repository.model import InferRequest, InferResponse

MAX_UNREAD_BYTES = 2**28  # Of one request's responses, beside the latest.

_RESPONSE_BYTES = 1024  # What one costs beside its tensors.


class Job:
    def __init__(self, request: InferRequest) -> None:
        self.request, self.arrived_s = request, time.monotonic()
        # What the model is given and asked for. A scheduler may add to the request's own.
        self.inputs, self.outputs = request.inputs, request.outputs
        self._unread: deque[InferResponse] = deque()
        self._unread_bytes = 0  # Of all but the first.
        self._reader: asyncio.Future[None] | None = None
        self.cancel: Callable[[], None] | None = None  # Set while an instance has it.
        self.expiry: asyncio.TimerHandle | None = None
        self.abandoned = self.answered = False
        self.held = False  # Its responses wait for those of earlier requests.

    def deliver(self, response: InferResponse) -> None:
        if response.final:
            self.cancel, self.answered = None, True
        if self.abandoned:
            return
        if self._unread_bytes > MAX_UNREAD_BYTES and not response.final:
            cause = f"Over {MAX_UNREAD_BYTES} bytes of responses were left unread. Read faster."
            response = InferResponse({}, final=True, error=Cancelled(cause))
            self.abandon()
        if self._unread:
            self._unread_bytes += _size(response)
        self._unread.append(response)
        self._wake_reader()

    def release(self) -> None:
        self.held = False
        self._wake_reader()

    def abandon(self) -> None:
        if self.cancel and not self.abandoned:
            self.cancel()
        self.abandoned = True

    async def next_response(self) -> InferResponse:
        if self.held or not self._unread:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if len(self._unread) > 1:
            self._unread_bytes -= _size(self._unread[1])
        return self._unread.popleft()

    def fail(self, error: DespinaError) -> None:
        self.deliver(InferResponse({}, final=True, error=error))

    def _wake_reader(self) -> None:
        if self._reader and self._unread and not (self.held or self._reader.done()):
            self._reader.set_result(None)


def _size(response: InferResponse) -> int:
    size = _RESPONSE_BYTES
    for tensor in response.outputs.values():
        is_text = tensor.dtype.kind == "O"
        size += (
            sum(map(len, tensor.flat))
            if is_text
            else math.prod(tensor.shape) * tensor.dtype.itemsize
        )
    return size
