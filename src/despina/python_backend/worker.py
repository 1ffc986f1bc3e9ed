"""The main thread of a model's process: it loads the model, and runs `execute`."""

import asyncio
import importlib.util
import json
import logging
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import cached_property, partial
from pathlib import Path
from types import CoroutineType
from typing import Any

from despina.python_backend import pb_utils, wire
from despina.python_backend.link import Link, OpenRequest, executing
from despina.python_backend.model_config import ModelConfig
from despina.python_backend.requests import InferenceRequest, answer, logger
from despina.python_backend.values import (
    InferenceResponse,
    TritonError,
    TritonModelException,
    unpack,
)
from despina.system.logs import Logging, configure_logging


class Worker:
    def __init__(self, link: Link) -> None:
        self._link = Link.current = link
        self._actions: dict[str, Callable[..., str | None]] = {
            "import": self._import,
            "complete": self._complete,
            "initialize": self._initialize,
            "finalize": self._finalize,
        }

    def run(self) -> None:
        for message in self._link.work():
            if isinstance(message, wire.Execute):
                self._execute(message.requests)
                continue
            try:
                value = self._actions[message.action](*message.arguments)
                reply = wire.Response(message.number, [], parameters={"value": value or ""})
            except Exception as error:
                logger.exception("It failed to %s.", message.action)
                reply = wire.Response(message.number, None, error=("INTERNAL", _summary(error)))
            sys.stdout.flush()
            self._link.send(reply)

    def _import(self, file: str, built_in: str, instance: str, level: int, *output: Any) -> None:
        configure_logging(Logging(logging.WARNING, *output), source=instance)
        logger.setLevel(level)
        path, self._instance = Path(file), instance
        if built_in:
            self._link.model_dir = file
            self._class = importlib.import_module(built_in).TritonPythonModel
        else:
            self._import_file(path)

    def _import_file(self, path: Path) -> None:
        self._link.model_dir = str(path.parent)
        sys.path += [str(path.parent), str(path.parent.parent)]
        sys.modules["triton_python_backend_utils"] = pb_utils
        # As in Triton, the version's folder is a package, so that relative imports work.
        name = f"{importlib.import_module(path.parent.name).__name__}.{path.stem}"
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        if not (module := sys.modules.get(name)):  # The package may have imported it.
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            sys.modules.setdefault(path.stem, module)
            spec.loader.exec_module(module)
        self._class = getattr(module, "TritonPythonModel", None)
        if not hasattr(self._class, "execute"):
            raise TritonModelException(
                f"{path.name} needs a class TritonPythonModel with execute()."
            )
        if hasattr(self._class, "is_ready"):
            logger.warning("is_ready() is ignored: a model is ready while its processes run.")

    def _complete(self, config: str) -> str:
        if not (complete := getattr(self._class, "auto_complete_config", None)):
            return config
        if not isinstance(completed := complete(ModelConfig(config)), ModelConfig):
            raise TritonModelException("auto_complete_config must return the config that it takes.")
        return str(completed)

    def _initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self._name, self._outputs = config["name"], {each["name"] for each in config["output"]}
        self._link.decoupled = pb_utils.using_decoupled_model_transaction_policy(config)
        assert self._class
        self._model = self._class()
        if hasattr(self._model, "initialize"):
            self._settle(self._model.initialize(args))
        self._link.serving = True

    def _finalize(self) -> None:
        self._link.serving = False
        if hasattr(self._model, "finalize"):
            self._settle(self._model.finalize())

    def _execute(self, messages: list[wire.Request]) -> None:
        link, result = self._link, None
        states = [link.accept(each.number, set(each.outputs) or self._outputs) for each in messages]
        executing.set(states)
        requests = []  # Outlives a failure's report, or the senders would end the requests first.
        try:
            if states[0].cancelled and all(state.cancelled for state in states):
                self._fail(states, "The request was cancelled.")
            else:
                for message, state in zip(messages, states, strict=True):
                    inputs = [unpack(link.transfer, tensor) for tensor in message.inputs]
                    requests.append(InferenceRequest._arrived(message, inputs, state, self._name))
                result = self._model.execute(list(requests))
            if link.decoupled and isinstance(result, CoroutineType):
                self._submit(result).add_done_callback(partial(self._ended, requests, states))
                result = None
            self._answer(states, self._settle(result))
        except Exception as error:
            self._report(states, error)
            link.send(wire.Executed())

    def _answer(self, states: list[OpenRequest], responses: Any) -> None:
        link = self._link
        if responses is None:
            link.send(wire.Executed())
            return
        if link.decoupled:
            raise TritonModelException("A decoupled model's execute() must return None.")
        if not isinstance(responses, list) or len(responses) != len(states):
            raise _bad_return(len(states))
        with link.lock:
            answers = []
            try:
                for state, response in zip(states, responses, strict=True):
                    if isinstance(response, InferenceResponse) == state.ended:
                        raise _bad_return(len(states))
                    if not state.ended:
                        answers.append(answer(state, response, final=True))
            except Exception:
                link.send(*answers)
                raise
            link.send(*answers, wire.Executed())

    def _ended(
        self, _: list[InferenceRequest], states: list[OpenRequest], run: Future[Any]
    ) -> None:
        if error := asyncio.CancelledError() if run.cancelled() else run.exception():
            self._report(states, error)

    def _report(self, states: list[OpenRequest], error: BaseException) -> None:
        if not all(state.cancelled for state in states):
            logger.error("execute() failed.", exc_info=error)
        self._fail(
            states,
            f"Failed to process the request(s) for model '{self._instance}', "
            f"message: {_summary(error)}",
        )

    def _fail(self, states: list[OpenRequest], message: str) -> None:
        response = InferenceResponse(error=TritonError(message))
        with self._link.lock:
            self._link.send(*(answer(d, response, final=True) for d in states if not d.ended))

    def _settle(self, result: Any) -> Any:
        return self._submit(result).result() if isinstance(result, CoroutineType) else result

    def _submit(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="execute", daemon=True).start()
        return loop


def _bad_return(num_requests: int) -> TritonModelException:
    return TritonModelException(
        f"execute() must return a list of one InferenceResponse for each of its {num_requests} "
        "requests, or answer them through their senders and return None."
    )


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".encode(errors="replace").decode()
