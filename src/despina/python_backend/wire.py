"""What the server and a Python model's process say to each other.

There are two connections. The process's main thread reads `Work` from one, so that a request wakes
only the thread that runs it. A second thread reads `Control` from the other at any time. All that
the process says goes back on the first, in one order.
"""

from typing import Any

import msgspec

Parameters = dict[str, bool | int | float | str]
# The parameters that Triton takes for itself, and shows as properties of the request.
_RESERVED = ("sequence_id", "sequence_start", "sequence_end", "priority", "timeout", "headers")


def own_parameters(given: Parameters) -> Parameters:
    """Those that are meant for the model, and not for the server."""
    return {
        name: value
        for name, value in given.items()
        if name not in _RESERVED and not name.startswith(("triton_", "binary_data_output"))
    }


class Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class DeviceHandle(msgspec.Struct, array_like=True):
    """GPU memory, which its owner keeps until it is told to `Release` it."""

    owner_pid: int
    token: int
    device: int
    allocation: bytes  # A CUDA IPC handle.
    offset: int


class WireTensor(msgspec.Struct, array_like=True, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: bytearray | int | DeviceHandle  # A number is that of a memory file, sent ahead.


class Request(msgspec.Struct, array_like=True, gc=False):
    number: int  # Chosen by whoever sends it.
    id: str
    inputs: list[WireTensor]
    outputs: list[str]
    parameters: Parameters


class Response(Message):
    """For the request, call or query of that number."""

    number: int
    outputs: list[WireTensor] | None  # None with no error is a final flag on its own.
    final: bool = True
    parameters: Parameters | None = None
    error: tuple[str, str] | None = None  # Code and message.


class Execute(Message):
    requests: list[Request]


class Query(Message):
    """Either side has the other run a named action. The `Response` has the parameter "value"."""

    number: int
    action: str
    arguments: list[Any]


class Cancel(Message):
    """From the server, a request. From the model, a call."""

    number: int


class Release(Message):
    token: int


class Fetch(Message):
    """Asks for a copy of GPU memory, as a `Response`."""

    number: int
    token: int


class Executed(Message):
    """The oldest `Execute` no longer keeps the instance busy."""


class Call(Message):
    model: str
    version: str
    decoupled: bool
    outputs_on_cpu: bool
    request: Request


class Copied(Message):
    """The GPU tensors of the oldest `Response` that had any are no longer needed."""


class Measurement(Message):
    name: str
    labels: dict[str, str]
    operation: str  # increment, set or observe.
    value: float


Work = Execute | Query
Control = Response | Cancel | Release | Fetch
FromModel = Response | Executed | Call | Query | Cancel | Copied | Measurement
