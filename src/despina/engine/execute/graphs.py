"""Running the parts of a step: as they are, or by replaying recordings or CUDA graphs."""

import bisect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from despina.kernels.interface import Int32Array

Result = TypeVar("Result")

# Rows are free at first, and then padding should waste little. On Hopper 48, 96, 224, 448 and 896
# rows take longer than the next size does.
_SIZES = [1, 2, 4, 8, 16, 32, 64, 128, 160, 192, 256, 320, 384, 512, 640]
_SIZES += [*range(768, 4097, 256)]
_MOST_RECORDED_ROWS = 32
_PLAN_WORDS_PER_ROW = 16
_PLAN_WORDS_FIXED = 2**16


class Key(NamedTuple):
    part: Literal[
        "forward", "head", "finish and head", "sample", "keep drafts", "accept", "catch up", "draft"
    ]
    rows: int
    decode_only: bool = False
    adapted: bool = False


class Eager:
    def padded(self, rows: int, *, one_each: bool) -> int:
        """The rows to run. `one_each` says that there is one for each sequence."""
        return rows

    def place(self, plan: Int32Array, name: str) -> Tensor:
        """One of the step's plans, on the device."""
        return torch.from_numpy(plan)

    def run(self, key: Key, work: Callable[[], Result]) -> Result:
        return work()

    def forget_adapted(self) -> None:
        """The adapters' weights have moved."""


class Recordings(Eager):
    """For the CPU's kernels, when no other rank takes part. Only decoding is worth recording."""

    def __init__(self) -> None:
        self._plans: dict[str, Tensor] = {}
        self._recorded: dict[Key, tuple[Callable[[], None], Any]] = {}

    def place(self, plan: Int32Array, name: str) -> Tensor:
        if name not in self._plans or len(plan) > len(self._plans[name]):
            self._plans[name] = torch.zeros(2 * len(plan), dtype=torch.int32)
            self._recorded.clear()
        self._plans[name].numpy()[: len(plan)] = plan
        return self._plans[name]

    def run(self, key: Key, work: Callable[[], Result]) -> Result:
        from despina.kernels.cpu.recording import recording

        if (
            key.part != "forward"
            or key.adapted
            or not key.decode_only
            or key.rows > _MOST_RECORDED_ROWS
        ):
            return work()
        if key in self._recorded:
            replay, result = self._recorded[key]
            replay()
            return result  # type: ignore[no-any-return]
        with recording() as recorded:
            fresh = work()
        self._recorded[key] = recorded.replay, fresh
        return fresh


class Graphs(Eager):
    """Work with the same key must launch the same kernels on the same addresses.

    All graphs share their temporary memory, so a result lasts until a graph with another key
    runs, unless it lives in a buffer of its own.
    """

    def __init__(
        self, max_samples: int, max_num_tokens: int, device: torch.device, pool: Any
    ) -> None:
        self.sequence_sizes = _sizes(1, max_samples)
        self.token_sizes = _sizes(16, max_num_tokens)
        self.capturing = False  # Until it is set, work runs eagerly, at the padded sizes.
        words = _PLAN_WORDS_PER_ROW * (max_samples + max_num_tokens) + _PLAN_WORDS_FIXED
        self._plans = defaultdict[str, Tensor](
            lambda: torch.zeros(words, dtype=torch.int32, device=device)
        )
        self._pool = pool
        self._captured: dict[Key, tuple[torch.cuda.CUDAGraph, Any]] = {}

    def padded(self, rows: int, *, one_each: bool) -> int:
        sizes = self.sequence_sizes if one_each else self.token_sizes
        return sizes[bisect.bisect_left(sizes, rows)]

    def place(self, plan: Int32Array, name: str) -> Tensor:
        staged = torch.from_numpy(plan).pin_memory()
        return self._plans[name][: len(plan)].copy_(staged, non_blocking=True)

    def run(self, key: Key, work: Callable[[], Result]) -> Result:
        if key in self._captured:
            graph, result = self._captured[key]
            graph.replay()
            return result  # type: ignore[no-any-return]
        if not self.capturing:
            return work()
        # `torch.cuda.graph` would also synchronise and collect garbage, for every graph.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="relaxed")
        try:
            self._captured[key] = graph, work()
        finally:
            graph.capture_end()
        return self.run(key, work)

    def forget_adapted(self) -> None:
        torch.cuda.current_stream().synchronize()
        self._captured = {key: each for key, each in self._captured.items() if not key.adapted}


def _sizes(least: int, most: int) -> list[int]:
    beyond = range(_SIZES[-1] + 1024, most, 1024)
    return [*(size for size in (*_SIZES, *beyond) if least <= size < most), most]
