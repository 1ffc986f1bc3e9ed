"""Noticing a process that has stopped making progress, and pacing its restarts."""

import asyncio
import time
from collections.abc import Callable

_GRACE_S = 0.5  # If this process was itself held up, the answer may be waiting to be read.
_LONGEST_PAUSE_S = 30.0
_STEADY_S = 60.0  # After running this long, a process is started again without a pause.


class Backoff:
    def __init__(self) -> None:
        self._pause_s, self._since = 0.0, time.monotonic()

    def reset(self) -> None:
        self._pause_s = 0.0

    async def pause(self) -> None:
        """Call this before each restart."""
        if time.monotonic() - self._since > _STEADY_S:
            self.reset()
        await asyncio.sleep(self._pause_s)
        self._pause_s = min(2 * self._pause_s + 0.25, _LONGEST_PAUSE_S)
        self._since = time.monotonic()


class Watchdog:
    """Its timer runs only while the process has work, or for one period after `wake`."""

    def __init__(
        self,
        timeout_s: float,
        *,
        is_busy: Callable[[], bool],
        on_hang: Callable[[], None],
        ping: Callable[[], None] = lambda: None,
    ) -> None:
        self.timeout_s, self._ping, self._is_busy, self._on_hang = timeout_s, ping, is_busy, on_hang
        self.heard = False  # To be set by any message.
        self._timer: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        if self.timeout_s and not self._timer:
            self.heard = False
            self._ping()
            self._timer = asyncio.get_running_loop().call_later(self.timeout_s, self._check)

    def stop(self) -> None:
        self.timeout_s = 0
        if self._timer:
            self._timer.cancel()

    def _check(self, *, last_chance: bool = False) -> None:
        self._timer = None
        if self.heard:
            if self._is_busy():
                self.wake()
        elif last_chance:
            self._on_hang()
        else:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_GRACE_S, lambda: self._check(last_chance=True))
