"""Several generations, of tokens or of text, read as one stream."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, Self, TypeVar

from despina.errors import InvalidRequest

Delta = TypeVar("Delta")
Delta_co = TypeVar("Delta_co", covariant=True)


class Stream(Protocol[Delta_co]):
    def __aiter__(self) -> Self: ...

    async def __anext__(self) -> Delta_co: ...

    def cancel(self) -> None: ...


@contextmanager
def naming_row(row: int, num_rows: int) -> Iterator[None]:
    """Add the row's number to an error in one of several prompts."""
    try:
        yield
    except InvalidRequest as error:
        if error.param == "prompt" and num_rows > 1:
            error.problem = f"at index {row} {error.problem}"
        raise


class Batch(Generic[Delta]):
    """Gives (the generation's position, its delta). Leaving the `with` block cancels them all.

        with Batch(len(requests), lambda row: llm.generate(requests[row], options)) as batch:
            async for row, delta in batch:
                ...

    If one row is refused, those before it are cancelled.
    """

    def __init__(self, num_rows: int, start: Callable[[int], Stream[Delta]]) -> None:
        self._generations: list[Stream[Delta]] = []
        try:
            for row in range(num_rows):
                with naming_row(row, num_rows):
                    self._generations.append(start(row))
        except BaseException:
            for generation in self._generations:
                generation.cancel()
            raise
        self._running = len(self._generations)
        self._readers: list[asyncio.Task[None]] = []
        if self._running != 1:  # A lone generation, the common case, is read directly.
            # Bounded, so that tokens merge in their generations while the consumer lags.
            self._arrived = asyncio.Queue[tuple[int, Delta] | Exception | None](self._running)
            self._readers = [
                asyncio.create_task(self._read(*each)) for each in enumerate(self._generations)
            ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Delta]:
        if len(self._generations) == 1:
            return 0, await self._generations[0].__anext__()
        while self._running > 0:
            item = await self._arrived.get()
            if isinstance(item, tuple):
                return item
            if item is not None:
                raise item
            self._running -= 1
        raise StopAsyncIteration

    def cancel(self) -> None:
        """Harmless once all have ended. A reader that is waiting sees the end."""
        for generation in self._generations:
            generation.cancel()
        for reader in self._readers:
            reader.cancel()
        self._running = 0
        if self._readers and self._arrived.empty():
            self._arrived.put_nowait(None)

    async def _read(self, row: int, generation: Stream[Delta]) -> None:
        try:
            async for delta in generation:
                await self._arrived.put((row, delta))
        except Exception as error:
            await self._arrived.put(error)
        else:
            await self._arrived.put(None)
