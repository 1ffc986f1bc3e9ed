"""System shared memory, through which clients on this machine pass tensors."""

import asyncio
import os
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

from despina.api.kserve.tensor_formats import LARGE_BYTES, to_bytes
from despina.errors import AlreadyExists, InvalidRequest, NotFound, Unsupported
from despina.protocol.tensors import Array
from despina.system.spelling import quoted

# The parameters of a tensor that is in one.
Result = TypeVar("Result")

IN_REGION = {"shared_memory_region", "shared_memory_byte_size", "shared_memory_offset"}
MAX_REGIONS = 16384


@dataclass(frozen=True)
class _Region:
    key: str
    offset: int
    byte_size: int
    descriptor: int


class Regions:
    """They are read and written as files: a mapping would kill the server if a client shrank it."""

    def __init__(self, *, allowed: bool) -> None:
        self.allowed = allowed
        self._regions: dict[str, _Region] = {}

    def register(self, name: str, key: Any, offset: Any, byte_size: Any) -> None:
        self._check_allowed()
        if name in self._regions:
            raise AlreadyExists(f"The shared memory region {quoted(name)} is already registered.")
        if len(self._regions) >= MAX_REGIONS:
            raise InvalidRequest(f"{MAX_REGIONS} regions are registered. Unregister some.")
        if not isinstance(key, str) or not key.isprintable() or "/" in key.lstrip("/"):
            raise InvalidRequest("must be the name of a segment, such as /input.", param="key")
        try:
            flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
            descriptor = os.open(f"/dev/shm/{key.lstrip('/')}", flags)
        except OSError as error:
            raise InvalidRequest(
                f"{quoted(key)} cannot be opened: {error.strerror}.", param="key"
            ) from None
        found = os.fstat(descriptor)
        if not (stat.S_ISREG(found.st_mode) and _within(offset, byte_size, found.st_size)):
            os.close(descriptor)
            raise InvalidRequest(
                f"The region {quoted(name)} needs an offset and a byte_size within the "
                f"{found.st_size} bytes of {quoted(key)}."
            )
        self._regions[name] = _Region(key, offset, byte_size, descriptor)

    def unregister(self, name: str) -> None:
        """No name means all."""
        for each in [name] if name else list(self._regions):
            if region := self._regions.pop(each, None):
                os.close(region.descriptor)

    def status(self, name: str) -> list[dict[str, Any]]:
        if name and name not in self._regions:
            raise NotFound(f"There is no shared memory region {quoted(name)}.")
        return [
            {
                "name": each,
                "key": region.key,
                "offset": region.offset,
                "byte_size": region.byte_size,
            }
            for each, region in self._regions.items()
            if name in ("", each)
        ]

    async def read(self, tensor: str, parameters: Mapping[str, Any]) -> bytes:
        descriptor, offset, size = self.locate(tensor, parameters)
        return await _access(descriptor, size, lambda own: os.pread(own, size, offset))

    async def write(self, tensor: str, parameters: Mapping[str, Any], array: Array) -> None:
        data = await to_bytes(array)
        descriptor, offset, size = self.locate(tensor, parameters)
        if len(data) > size:
            raise InvalidRequest(
                f"takes {len(data)} bytes, but its shared_memory_byte_size is {size}.", param=tensor
            )
        await _access(descriptor, len(data), lambda own: os.pwrite(own, data, offset))

    def locate(self, tensor: str, parameters: Mapping[str, Any]) -> tuple[int, int, int]:
        """The descriptor, the offset and the size."""
        self._check_allowed()
        name = str(parameters.get("shared_memory_region", ""))
        if not (region := self._regions.get(name)):
            raise InvalidRequest(
                f"names the region {quoted(name)}. Register it first.", param=tensor
            )
        offset = parameters.get("shared_memory_offset", 0)
        size = parameters.get("shared_memory_byte_size")
        if not _within(offset, size, region.byte_size):
            raise InvalidRequest(
                f"needs a shared_memory_offset and a shared_memory_byte_size within the "
                f"{region.byte_size} bytes of the region {quoted(name)}.",
                param=tensor,
            )
        return region.descriptor, region.offset + offset, int(size or 0)

    def _check_allowed(self) -> None:
        if not self.allowed:
            raise Unsupported("shared_memory is off. Start the server with --allow-client-shm.")


async def _access(descriptor: int, num_bytes: int, copy: Callable[[int], Result]) -> Result:
    """A large copy goes to a thread, with its own descriptor: the region may be unregistered."""
    if num_bytes <= LARGE_BYTES:
        return copy(descriptor)

    def copy_and_close(file: BinaryIO) -> Result:
        with file:
            return copy(file.fileno())

    return await asyncio.to_thread(copy_and_close, os.fdopen(os.dup(descriptor), "rb"))


def _within(offset: Any, size: Any, total: int) -> bool:
    return type(offset) is type(size) is int and 0 <= offset <= offset + size <= total
