"""A queue between threads that can be waited for together with sockets."""

import os
from collections import deque
from contextlib import suppress
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Inbox(Generic[Item]):
    def __init__(self) -> None:
        self._items: deque[Item] = deque()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    @property
    def empty(self) -> bool:
        return not self._items

    def fileno(self) -> int:
        return self._bell

    def put(self, item: Item) -> None:
        self._items.append(item)
        os.eventfd_write(self._bell, 1)

    def take(self) -> list[Item]:
        with suppress(BlockingIOError):
            os.eventfd_read(self._bell)
        return [self._items.popleft() for _ in range(len(self._items))]

    def close(self) -> None:
        os.close(self._bell)
