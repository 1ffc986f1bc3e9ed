"""The server process from start to exit."""

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import uvloop

from despina.api.ports import claim_ports
from despina.cli.banner import print_banner, say
from despina.cluster.progress import Stages
from despina.errors import DespinaError, StartupError, Unavailable
from despina.settings import EngineSettings
from despina.text.local import local_llm


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model: str
    served_model_name: str | None
    host: str
    http_port: int
    grpc_port: int
    metrics_port: int
    engine: dict[str, Any]  # The fields of `EngineSettings`, not yet checked.


def run(settings: ServerSettings) -> NoReturn:
    """Serve until a signal comes or the engine dies, and end the process."""
    _prepare_process()
    status = uvloop.new_event_loop().run_until_complete(_Server(settings).exit_status())
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    # All is closed by now. A normal exit would wait for the threads of an interrupted download.
    os._exit(status)


class _Server:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._began = time.monotonic()
        self._serving = False
        self._signal: int | None = None

    async def exit_status(self) -> int:
        work = asyncio.create_task(self._serve())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, work, number)
        try:
            await work
        except DespinaError as error:
            say(f"Error: {error}", "red")
            return 1
        except asyncio.CancelledError:
            say("Stopped.")
        return 0 if self._serving else 128 + (self._signal or 0)

    def _stop(self, work: asyncio.Task[None], number: int) -> None:
        if self._signal is None:  # A second cancellation would cut the clean-up short.
            self._signal = number
            work.cancel()

    async def _serve(self) -> None:
        settings = self._settings
        engine_settings, name = _engine_settings(settings.engine), _model_name(settings)
        async with AsyncExitStack() as stack:
            ports = stack.enter_context(
                claim_ports(
                    settings.host,
                    http=settings.http_port,
                    grpc=settings.grpc_port,
                    metrics=settings.metrics_port,
                )
            )
            with Stages() as stages:
                llm, engine = await stack.enter_async_context(
                    local_llm(
                        settings.model,
                        engine_settings,
                        stages,
                        meanwhile=lambda: import_module("despina.api.server"),
                    )
                )
            from despina.api.server import serve
            from despina.repository.builtin import checkpoint_repository

            repository = checkpoint_repository(name, llm)
            gc.freeze()  # Or each full collection would pause the streams to walk every module.
            addresses = await stack.enter_async_context(serve(repository, ports))
            stack.callback(engine.close)  # First to go, so that open requests are told why.
            self._serving = True
            for warning in engine.info.warnings:
                say(f"Warning: {warning}", "yellow")
            print_banner(name, llm, addresses, time.monotonic() - self._began)
            await engine.wait_closed()
        raise Unavailable(
            "The engine's process ended, so the server has stopped. If no cause is printed above, "
            "the system probably ran out of memory: lower --kv-cache-tokens or --max-batch-size."
        )


def _prepare_process() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    # `transformers` imports torch if it finds it, which takes 2 s and 240 MB. Only the engine
    # needs it. Hidden like this, it is missed with a notice, which is of no use to anyone.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Texts come one at a time.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # It would log what despina reports itself.
    with suppress(ValueError, OSError):
        # Each connection takes a descriptor, and the usual soft limit is 1,024.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _engine_settings(fields: dict[str, Any]) -> EngineSettings:
    try:
        return EngineSettings(**fields)
    except StartupError as error:
        field, problem = str(error).split(" ", 1)
        raise StartupError(f"--{field.replace('_', '-')} {problem}") from None


def _model_name(settings: ServerSettings) -> str:
    name = settings.served_model_name
    if name is None:
        folder = Path(settings.model).expanduser()
        name = Path(os.path.normpath(folder.absolute())).name if folder.is_dir() else settings.model
    elif not name.strip():
        raise StartupError("--served-model-name is empty. Give a name, or leave the flag out.")
    return name.encode(errors="replace").decode()  # A file's name need not be valid Unicode.
