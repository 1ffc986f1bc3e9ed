"""An event loop in a thread of its own, for callers that block."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any, TypeVar

from despina.errors import Unavailable

Result = TypeVar("Result")


class Portal:
    """Any thread may call it, even one that runs a loop itself, as a notebook's does."""

    def __init__(self, closed_message: str) -> None:
        self._closed_message = closed_message
        self._loop = asyncio.new_event_loop()
        self._resources = AsyncExitStack()
        self._closing = asyncio.Event()
        self._closed = threading.Event()
        self._open = True
        self._lock = threading.RLock()  # No call may be queued behind the request to close.
        threading.Thread(target=self._run_loop, name="despina", daemon=True).start()

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Wait for the result. An interruption, such as Ctrl-C, cancels the work."""
        with self._lock:
            if not self._open:
                work.close()
                raise Unavailable(self._closed_message)
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise Unavailable(self._closed_message) from None
        finally:
            future.cancel()

    def hold(self, resource: AbstractAsyncContextManager[Result]) -> Result:
        """Enter the context, and stay in it until the portal closes."""
        return self.run(self._resources.enter_async_context(resource))

    def call_soon(self, action: Callable[[], object]) -> None:
        """Does not block, so a finaliser may call it."""
        with suppress(RuntimeError):  # The loop has closed, and nothing is left to act on.
            self._loop.call_soon_threadsafe(action)

    def begin_closing(self) -> None:
        with self._lock:
            self._open = False
        self.call_soon(self._closing.set)

    def close(self) -> None:
        """Cancel all work and leave all contexts."""
        self.begin_closing()
        self._closed.wait()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.run(self._until_closed())
            finally:
                self._closed.set()

    async def _until_closed(self) -> None:
        async with self._resources:
            await self._closing.wait()
            work = asyncio.all_tasks() - {asyncio.current_task()}
            for task in work:
                task.cancel()
            await asyncio.gather(*work, return_exceptions=True)
