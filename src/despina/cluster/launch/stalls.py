"""The watchdog of an engine that is starting.

Loading may take hours, and ranks wait for each other meanwhile. So an engine has hung only when all
of its ranks have stalled at once. A rank's supervisor tells that by the data that the process
moves, and not by its CPU time, since NCCL spins while it waits.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from despina.cluster.launch.wire import Activity
from despina.protocol.messages import Progress

LEAST_TIMEOUT_S = 30.0

_LOOKS = 4  # In each timeout.
_PAGE_BYTES = 2**12
_NOISE_BYTES = 2**20  # A process that only waits still takes a page fault now and then.

Report = Callable[[Activity], None]


class RankWatch:
    """Reports when one process stalls, and when it goes on again."""

    def __init__(self, pid: int, watchdog_s: float, report: Report) -> None:
        self._pid, self._report = pid, report
        self._timeout_s = watchdog_s and max(watchdog_s, LEAST_TIMEOUT_S)
        self._stage, self._num_reports = "Starting", 0
        self.stalled = False
        self.has_started = False  # The watch then ends at the next stall, which is for good.

    def note(self, progress: Progress) -> None:
        count = f", {progress.done} of {progress.total}" * bool(progress.total)
        self._stage, self._num_reports = progress.stage + count, self._num_reports + 1

    async def run(self) -> None:
        mark, still = 0, 0
        while self._timeout_s:
            await asyncio.sleep(self._timeout_s / _LOOKS)
            if not (moved := _bytes_moved(self._pid)):
                return  # It has ended, or the kernel does not count, as in gVisor.
            moved += self._num_reports * _NOISE_BYTES
            mark, still = (moved, 0) if moved - mark >= _NOISE_BYTES else (mark, still + 1)
            if self.stalled != (still >= _LOOKS):
                self.stalled = not self.stalled
                stalled_s = self._timeout_s * self.stalled
                self._report(Activity(stalled_s, self._stage, self._num_reports))
            if self.stalled and self.has_started:
                return


class StartWatchdog:
    """A rank that has no process yet has not stalled: it may be downloading the checkpoint."""

    def __init__(self, num_ranks: int, on_hang: Callable[[str], None]) -> None:
        self._num_ranks, self._on_hang = num_ranks, on_hang
        self._stalled: dict[int, Activity] = {}

    def hear(self, rank: int, activity: Activity) -> None:
        self._stalled.pop(rank, None)
        if activity.stalled_s:
            self._stalled[rank] = activity
        if len(self._stalled) == self._num_ranks:
            self._on_hang(self._diagnosis())

    def _diagnosis(self) -> str:
        """All ranks go through the same stages, so those that are behind hold up the rest."""
        ranks = defaultdict[int, list[int]](list)
        for rank, activity in sorted(self._stalled.items()):
            ranks[activity.num_reports].append(rank)
        behind = ranks[min(ranks)]
        activity = self._stalled[behind[0]]
        who = f"Rank{'s' * (len(behind) > 1)} {', '.join(map(str, behind))}"
        suspect = "the disk and the GPU there"
        if len(behind) == self._num_ranks > 1:
            suspect = "the network between the ranks, with NCCL_DEBUG=INFO on GPUs"
        return (
            f"{who} made no progress for {activity.stalled_s:g} s, at the stage "
            f'"{activity.stage}". Check {suspect}, or raise --watchdog-seconds.'
        )


def _bytes_moved(pid: int) -> int:
    """Roughly what a process and its finished children have read, written and newly touched."""
    moved = 0
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        minor, children_minor, major, children_major = map(int, fields[7:11])
        # A major fault is a read from a disk, however slow, of a file that is mapped.
        moved = (minor + children_minor) * _PAGE_BYTES + (major + children_major) * _NOISE_BYTES
        if moved:
            moved += sum(map(int, Path(f"/proc/{pid}/io").read_bytes().split()[1::2]))
    return moved
