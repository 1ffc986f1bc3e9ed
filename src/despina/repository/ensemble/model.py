"""Running an ensemble."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from functools import lru_cache
from itertools import pairwise
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.errors import DespinaError, InvalidRequest, error_with_code
from despina.repository.ensemble.plan import Stage, Step, stages_for
from despina.repository.model import LONE_FINAL, InferRequest, InferResponse, Model, Responses
from despina.repository.registry import Repository
from despina.repository.served import ServedModel

Values = dict[str, Any]  # By the ensemble's names. A tensor that is absent has no entry.
# The values at the end of the last stage, or None for a final flag alone; and whether it is final.
Outcomes = AsyncGenerator[tuple[Values | None, bool], None]

_RUN_AHEAD = 64  # Responses of a stream whose later steps may be under way at once.


class Ensemble(Model):
    takes_device_tensors = True

    def __init__(self, config: ModelConfig, steps: list[Step], repository: Repository) -> None:
        self.config, self.steps, self._repository = config, steps, repository
        self._outputs = tuple(dict.fromkeys(each.name for each in config.output))
        self._stages = lru_cache(64)(lambda outputs: stages_for(steps, outputs))
        self._batched = config.max_batch_size > 0

    @property
    def ready(self) -> bool:
        return all(self._repository.is_ready(step.model, step.version) for step in self.steps)

    async def infer(self, request: InferRequest) -> Responses:
        request.mark_started()
        wanted = tuple(request.outputs) or self._outputs
        run = _Run(request, self._repository, self._batched)
        try:
            async with aclosing(
                run.outcomes(self._stages(wanted), dict(request.inputs))
            ) as outcomes:
                async for values, final in outcomes:
                    if values is None:
                        yield LONE_FINAL
                        continue
                    outputs = {name: values[name] for name in wanted if name in values}
                    if not outputs and not self.needs_stream:
                        raise InvalidRequest(
                            "unexpected deadlock: no step gave a requested output."
                        )
                    yield InferResponse(outputs, final)
        except DespinaError as error:
            raise error_with_code(
                error.code, f"in ensemble '{self.config.name}', {error}"
            ) from None


class _Run:
    def __init__(self, request: InferRequest, repository: Repository, batched: bool) -> None:
        self._request, self._repository, self._batched = request, repository, batched

    async def outcomes(self, stages: list[Stage], values: Values) -> Outcomes:
        stage, *deeper = stages
        await self._run_steps(stage.steps, values)
        if stage.stream is None:
            yield values, True
            return
        served, request = self._call(stage.stream, values)
        aside = asyncio.create_task(self._run_steps(stage.aside, values))
        # Responses that merge while unread are read one at a time, each after the last is finished.
        overlap = len(deeper) == 1 and deeper[0].steps and not served.model.merges_responses
        try:
            async with aclosing(served.infer(request)) as responses:
                inputs = self._inputs(stage.stream, responses, values, aside)
                follow = self._overlapped if overlap else self._in_turn
                async with aclosing(inputs), aclosing(follow(deeper, inputs)) as outcomes:
                    async for outcome in outcomes:
                        yield outcome
        finally:
            await _cancel([aside])

    async def _inputs(
        self,
        step: Step,
        responses: Responses,
        values: Values,
        aside: asyncio.Task[Values],
    ) -> Outcomes:
        """What the next stage starts from, for each response of a stream."""
        async for response in responses:
            if response.error:
                raise response.error
            await aside
            if response is LONE_FINAL:
                yield None, True
            else:
                yield values | self._results(step, response), response.final

    async def _in_turn(self, stages: list[Stage], inputs: Outcomes) -> Outcomes:
        async for values, last in inputs:
            if values is None:
                yield None, True
                continue
            async with aclosing(self.outcomes(stages, values)) as outcomes:
                async for outcome, final in outcomes:
                    if outcome is not None or last:
                        yield outcome, final and last

    async def _overlapped(self, stages: list[Stage], inputs: Outcomes) -> Outcomes:
        """Keeps the order, so an error comes after the responses that were sent before it."""
        runs = asyncio.Queue[tuple[asyncio.Task[Values] | None, bool]]()
        room = asyncio.Semaphore(_RUN_AHEAD)

        async def start_runs() -> None:
            try:
                async for values, final in inputs:
                    if values is not None:
                        await room.acquire()
                        runs.put_nowait(
                            (asyncio.create_task(self._run_steps(steps, values)), final)
                        )
            finally:
                runs.put_nowait((None, True))

        steps, starter = stages[0].steps, asyncio.create_task(start_runs())
        try:
            while True:
                run, final = await runs.get()
                await (run or starter)
                room.release()
                yield run.result() if run else None, final
                if final:
                    return
        finally:
            starter.cancel()
            await _cancel([starter, *(runs.get_nowait()[0] for _ in range(runs.qsize()))])

    async def _run_steps(self, steps: list[Step], values: Values) -> Values:
        if all(before in step.after for before, step in pairwise(steps)):
            for step in steps:
                await self._run_step(step, values)
            return values

        async def when_ready(step: Step) -> None:
            for before in step.after:
                if before in tasks:
                    await asyncio.shield(tasks[before])
            await self._run_step(step, values)

        tasks = {step: asyncio.create_task(when_ready(step)) for step in steps}
        try:
            await asyncio.gather(*tasks.values())
        finally:
            await _cancel(tasks.values())
        return values

    async def _run_step(self, step: Step, values: Values) -> None:
        served, request = self._call(step, values)
        values |= self._results(step, await served.infer_once(request))

    def _call(self, step: Step, values: Values) -> tuple[ServedModel, InferRequest]:
        served = self._repository.find(step.model, step.version)
        inputs = {name: values[ours] for name, ours in step.inputs.items() if ours in values}
        if self._batched != bool(served.signature.max_batch_size):
            for name, tensor in inputs.items():
                if spec := served.signature.inputs.get(name):
                    inputs[name] = _with_rank(tensor, len(spec.shape))
        outer = self._request
        request = InferRequest(inputs, list(step.outputs), outer.id, outer.parameters)
        request.device_outputs = request.nested = True
        return served, request

    def _results(self, step: Step, response: InferResponse) -> Values:
        return {
            step.outputs[name]: each
            for name, each in response.outputs.items()
            if name in step.outputs
        }


def _with_rank(tensor: Any, rank: int) -> Any:
    """Adds or removes a batch dimension of 1, between models of which only one batches."""
    if len(tensor.shape) == rank - 1:
        return tensor.reshape((1, *tensor.shape))
    if len(tensor.shape) == rank + 1 and len(tensor) == 1:
        return tensor.reshape(tensor.shape[1:])
    return tensor


async def _cancel(tasks: Iterable[asyncio.Task[Any] | None]) -> None:
    """Cancel the tasks and wait for them. Only the first error matters, so theirs are dropped."""
    started = [task for task in tasks if task]
    for task in started:
        task.cancel()
    await asyncio.gather(*started, return_exceptions=True)
