"""A scheduler and a runner, with steps queued ahead of the host."""

from collections import deque
from collections.abc import Callable

from despina.engine.runner import Runner
from despina.engine.scheduler import Scheduler
from despina.engine.steps import Step, StepResult
from despina.generation import EngineInfo
from despina.messages import StepOutput


class Engine:
    def __init__(self, info: EngineInfo, scheduler: Scheduler, runner: Runner) -> None:
        self.info, self.scheduler, self._runner = info, scheduler, runner
        self._under_way: deque[tuple[Step, Callable[[], StepResult]]] = deque()

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._under_way

    def advance(self) -> dict[int, StepOutput]:
        """Queue a step, then wait for the oldest if the device has enough to do. News by client."""
        if step := self.scheduler.schedule():
            self._under_way.append((step, self._runner.launch(step)))
            if len(self._under_way) < self._runner.depth:
                return {}
        oldest, result = self._under_way.popleft()
        return self.scheduler.retire(oldest, result())
