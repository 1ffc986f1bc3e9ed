"""Recording a step's launches, to replay them as a GPU replays a graph.

Preparing the launches takes Python a fifth as long as a small model's kernels run.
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
    """The work is also done. Its inputs must stay at their addresses."""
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
    token = _current.set(None)  # What it performs in turn, it will perform again itself.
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
