"""A scheduler and a runner, with steps queued ahead of the host."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from despina.engine.cache.leases import Fetch
from despina.engine.schedule.beams import BeamSearches
from despina.engine.schedule.grammar import GrammarMatcher
from despina.engine.schedule.scheduler import Planned, Scheduler
from despina.engine.steps import Masks, Step, StepResult
from despina.protocol.generation import EngineInfo, GenerateRequest
from despina.protocol.messages import StepOutput


class Launcher(Protocol):
    depth: int  # Steps that may be under way at once.

    def launch(self, step: Step, masks: Masks) -> Callable[[], StepResult]: ...

    def await_near_end(self) -> None: ...


class _UnderWay(NamedTuple):
    planned: Planned
    result: Callable[[], StepResult]
    fetches: list[Fetch]  # They may write to blocks that this step, or an earlier one, still uses.


class Engine:
    def __init__(self, info: EngineInfo, scheduler: Scheduler, runner: Launcher) -> None:
        self.info, self.scheduler, self._runner = info, scheduler, runner
        self.due_fetches: list[Fetch] = []  # For whoever drives the engine to take and start.
        self.paused = False  # It then plans no step, but ends those that are under way.
        self._under_way: deque[_UnderWay] = deque()
        self._searches = BeamSearches(scheduler)

    @property
    def is_stepping(self) -> bool:
        return bool(self._under_way)

    def submit(
        self,
        client: int,
        first_id: int,
        request: GenerateRequest,
        matcher: GrammarMatcher | None = None,
    ) -> None:
        """`matcher` is the request's grammar, compiled."""
        if request.beams:
            self._searches.submit(client, first_id, request)
        else:
            self.scheduler.submit(client, first_id, request, matcher)

    def cancel(self, client: int, ids: list[int] | None = None) -> None:
        self._searches.cancel(client, ids)
        self.scheduler.cancel(client, ids)

    def advance(self) -> dict[int, StepOutput] | None:
        """Queue a step, then wait for the oldest if the device has enough to do.

        Gives the outputs by client, or None if nothing can be done until a message arrives.
        """
        retired: list[dict[int, StepOutput]] = []

        def masks(planned: Planned) -> Masks:
            """The device has the new step's forward pass to do meanwhile."""
            if self._under_way and self.scheduler.masks_need_outputs:
                retired.append(self._retire())  # Outside a pipeline, it is the only one.
            yield from planned.masks

        if planned := None if self.paused else self.scheduler.schedule():
            result = self._runner.launch(planned.step, masks(planned))
            self._under_way.append(_UnderWay(planned, result, []))
        if fetches := self.scheduler.take_fetches():
            (self._under_way[-1].fetches if self._under_way else self.due_fetches).extend(fetches)
        if not self._under_way:
            return None
        if planned and len(self._under_way) < self._runner.depth:
            return retired[0] if retired else {}
        return self._retire()

    def await_next_step(self) -> None:
        """Put off planning while the device has enough to do, so that new prompts can get in."""
        if self._under_way and self._under_way[-1].planned.is_long and self.scheduler.has_room:
            self._runner.await_near_end()

    def _retire(self) -> dict[int, StepOutput]:
        oldest = self._under_way.popleft()
        outputs = self.scheduler.retire(oldest.planned, oldest.result())
        self._searches.take_in(outputs)
        self.due_fetches += oldest.fetches
        return outputs
