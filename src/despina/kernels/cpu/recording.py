"""Recording a step's launches, to replay them like a CUDA graph.

Without it, preparing the launches in Python adds a fifth to a small model's kernel time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor


class Recording:
    def __init__(self) -> None:
        self.actions: list[Callable[[], object]] = []
        self.buffers: dict[tuple[str, int, int], Tensor] = {}

    def replay(self) -> None:
        for action in self.actions:
            action()


_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def recording() -> Iterator[Recording]:
    """The work also runs while it is recorded. Its inputs must stay at their addresses."""
    token = _current.set(recorded := Recording())
    try:
        yield recorded
    finally:
        _current.reset(token)


def perform(action: Callable[[], object]) -> None:
    """All work on tensors goes through here, and writes only to tensors that outlive it."""
    if not (recorded := _current.get()):
        action()
        return
    recorded.actions.append(action)
    token = _current.set(None)  # Nested actions are replayed by this one, so do not record them.
    try:
        action()
    finally:
        _current.reset(token)


def scratch(name: str, rows: int, width: int) -> Tensor:
    """fp32. It holds its values until the same name is asked for again."""
    if not (recorded := _current.get()):
        return torch.empty(rows, width, dtype=torch.float32)
    if (key := (name, rows, width)) not in recorded.buffers:
        recorded.buffers[key] = torch.empty(rows, width, dtype=torch.float32)
    return recorded.buffers[key]


def fresh(rows: int, width: int) -> Tensor:
    """Like `scratch`, but nothing else is given the same memory."""
    recorded = _current.get()
    return scratch(str(len(recorded.buffers)) if recorded else "", rows, width)
