"""Serving a Python model's calls to other models (BLS), and its queries."""

import asyncio
import inspect
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from typing import Any

from despina.errors import DespinaError, InvalidRequest, last_message
from despina.python_backend import wire
from despina.repository.device_tensor import any_on_device
from despina.repository.model import LONE_FINAL, InferRequest, InferResponse
from despina.repository.python.process import Process
from despina.repository.registry import Repository


class Calls:
    def __init__(self, process: Process, repository: Repository) -> None:
        self._process, self._repository = process, repository
        self._running: dict[int, asyncio.Task[None]] = {}
        self._being_copied: deque[InferResponse] = deque()  # Keeps their GPU memory alive.
        self._actions: dict[str, Callable[..., Any]] = {
            "add_metric": repository.custom_metrics.add,
            "metric_value": repository.custom_metrics.value,
            "is_ready": repository.is_ready,
            "load": repository.load,
            "unload": repository.unload,
        }

    @property
    def waiting(self) -> bool:
        return bool(self._running)

    def handle(self, message: wire.FromModel) -> None:
        match message:
            case wire.Call(request=asked):
                try:
                    inputs = self._process.unpack(asked.inputs)
                except DespinaError as error:
                    return self._reply(asked.number, InferResponse({}, final=True, error=error))
                request = InferRequest(inputs, asked.outputs, asked.id, asked.parameters)
                request.device_outputs, request.nested = not message.outputs_on_cpu, True
                self._start(asked.number, self._call(message, request))
            case wire.Query():
                self._start(message.number, self._query(message))
            case wire.Cancel() if message.number in self._running:
                self._running[message.number].cancel()
            case wire.Copied():
                self._being_copied.popleft()
            case wire.Measurement():
                self._repository.custom_metrics.measure(
                    message.name, message.labels, message.operation, message.value
                )

    def cancel_all(self) -> None:
        for task in self._running.values():
            task.cancel()
        self._being_copied.clear()

    def _start(self, number: int, work: Coroutine[Any, Any, None]) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            del self._running[number]
            if not task.cancelled() and (error := task.exception()):
                known = error if isinstance(error, DespinaError) else DespinaError(repr(error))
                self._reply(number, InferResponse({}, final=True, error=known))

        self._running[number] = asyncio.create_task(work)
        self._running[number].add_done_callback(finish)

    async def _call(self, message: wire.Call, request: InferRequest) -> None:
        served = self._repository.find(message.model, message.version)
        number = message.request.number
        if message.decoupled:
            async with aclosing(served.infer(request)) as responses:
                async for response in responses:
                    self._reply(number, response)
        elif served.model.needs_stream:
            raise InvalidRequest(f"Model '{served.name}' is decoupled. Use exec(decoupled=True).")
        else:
            response = await served.infer_once(request)
            self._reply(number, InferResponse(response.outputs, True, response.parameters))

    async def _query(self, message: wire.Query) -> None:
        value = self._actions[message.action](*message.arguments)
        value = await value if inspect.isawaitable(value) else value
        self._reply(message.number, InferResponse({}, True, {"value": value or 0}))

    def _reply(self, number: int, response: InferResponse) -> None:
        channel, error = self._process.control, response.error
        if any_on_device(response.outputs):
            self._being_copied.append(response)
        outputs = None if response is LONE_FINAL else channel.pack(response.outputs)
        problem = (error.code, last_message(error)) if error else None
        channel.send(wire.Response(number, outputs, response.final, response.parameters, problem))
