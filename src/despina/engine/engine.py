"""A scheduler and a runner, with steps queued ahead of the host."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from despina.engine.leases import Fetch
from despina.engine.scheduler import Scheduler
from despina.engine.steps import Step, StepResult
from despina.generation import EngineInfo
from despina.messages import StepOutput


class Launcher(Protocol):
    depth: int  # Steps that may be under way at once.

    def launch(self, step: Step) -> Callable[[], StepResult]: ...


class _UnderWay(NamedTuple):
    step: Step
    result: Callable[[], StepResult]
    fetches: list[Fetch]  # They may write to blocks that this step, or an earlier one, still uses.


class Engine:
    def __init__(self, info: EngineInfo, scheduler: Scheduler, runner: Launcher) -> None:
        self.info, self.scheduler, self._runner = info, scheduler, runner
        self.due_fetches: list[Fetch] = []  # For whoever drives the engine to take and start.
        self._under_way: deque[_UnderWay] = deque()

    def advance(self) -> dict[int, StepOutput] | None:
        """Queue a step, then wait for the oldest if the device has enough to do.

        Gives the news by client, or None if nothing can be done until something comes from outside.
        """
        if step := self.scheduler.schedule():
            self._under_way.append(_UnderWay(step, self._runner.launch(step), []))
        if fetches := self.scheduler.take_fetches():
            (self._under_way[-1].fetches if self._under_way else self.due_fetches).extend(fetches)
        if not self._under_way:
            return None
        if step and len(self._under_way) < self._runner.depth:
            return {}
        oldest = self._under_way.popleft()
        news = self.scheduler.retire(oldest.step, oldest.result())
        self.due_fetches += oldest.fetches
        return news
