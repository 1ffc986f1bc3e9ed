"""Noticing an engine that has stopped making progress."""

import asyncio
from collections.abc import Callable

_GRACE_S = 0.5  # If this process was itself held up, the answer may be waiting to be read.


class Watchdog:
    """It is awake only while the engine has work, or for one period after `wake`."""

    def __init__(
        self,
        timeout_s: float,
        *,
        ping: Callable[[], None],
        is_busy: Callable[[], bool],
        on_hang: Callable[[], None],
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
