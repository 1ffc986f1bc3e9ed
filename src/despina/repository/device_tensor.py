"""A tensor that stays on a GPU while it passes from one Python model to another."""

import copy
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, Self

from despina.protocol.tensors import DTYPES, Array
from despina.python_backend.wire import DeviceHandle, WireTensor


class DeviceTensor:
    """Has what validation reads of an array. Its owner frees the memory once none refers to it."""

    def __init__(
        self, wire: WireTensor, fetch: Callable[[], Awaitable[Array]], release: Callable[[], None]
    ) -> None:
        assert isinstance(wire.data, DeviceHandle)
        self.datatype, self.shape, self.handle = wire.datatype, wire.shape, wire.data
        self.dtype, self._fetch = DTYPES[wire.datatype], fetch
        self._original: Self | None = None
        weakref.finalize(self, release).atexit = False

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, shape: tuple[int, ...]) -> Self:
        view = copy.copy(self)
        view.shape, view._original = shape, self
        return view

    async def to_host(self) -> Array:
        return (await self._fetch()).reshape(self.shape)


def any_on_device(tensors: dict[str, Any]) -> bool:
    return DeviceTensor in map(type, tensors.values())


async def on_host(tensors: dict[str, Any]) -> dict[str, Array]:
    return {
        name: await each.to_host() if isinstance(each, DeviceTensor) else each
        for name, each in tensors.items()
    }
