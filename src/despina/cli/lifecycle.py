"""The server process from start to exit."""

import asyncio
import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NoReturn

import uvloop

from despina.api.ports import Endpoints, Ports, claim_ports
from despina.cli.banner import say, show
from despina.cli.servables import Servable
from despina.cli.server_options import ServerOptions
from despina.cluster.launch.progress import Stages
from despina.errors import DespinaError, StartupError
from despina.system import tracing
from despina.system.descriptors import allow_many_connections
from despina.system.logs import configure_logging

if TYPE_CHECKING:
    from despina.repository.registry import Repository

# Frequent collections would only walk the open requests again and again. Full ones are as often as
# by default.
_COLLECTOR_THRESHOLDS = 10_000, 2, 2


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    servable: Servable
    endpoints: Endpoints
    options: ServerOptions = field(default_factory=ServerOptions)
    log_level: int = logging.INFO
    api_overrides: Mapping[str, Any] = field(default_factory=dict)  # Instead of the flags' fields.
    announce_as_triton: bool = False  # Print the lines that scripts wait for.
    # If there is one, the server runs only until it returns.
    job: Callable[["Repository", Ports], Awaitable[None]] | None = None


def run(read_settings: Callable[[], ServerSettings]) -> NoReturn:
    """Serve until a signal comes or the job is done, and end the process."""
    _prepare_process()
    try:
        status = uvloop.new_event_loop().run_until_complete(_Server(read_settings()).exit_status())
    except DespinaError as error:
        say(f"Error: {error}", "red")
        status = 1
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    # All is closed by now. A normal exit would wait for the threads of an interrupted download.
    os._exit(status)


class _Server:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._began = time.monotonic()
        self._serving = self._closing = False
        self._signal = 0
        try:
            configure_logging(settings.options.logging(settings.log_level))
        except OSError as error:
            raise StartupError(f"--log-file cannot be written: {error.strerror}.") from None
        self._api_settings = replace(settings.options.api_settings(), **settings.api_overrides)

    async def exit_status(self) -> int:
        work = asyncio.create_task(self._serve())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, work, number)
        with suppress(asyncio.CancelledError):
            await work
        if not self._signal:
            return 0
        say("Stopped.")
        return 0 if self._serving else 128 + self._signal

    def _stop(self, work: asyncio.Task[None], number: int) -> None:
        """A second signal cuts short the wait for requests, but never the clean-up."""
        self._signal = number
        if not self._closing:
            self._closing = not self._serving
            work.cancel()

    async def _serve(self) -> None:
        settings, servable = self._settings, self._settings.servable
        async with AsyncExitStack() as stack:
            ports = stack.enter_context(claim_ports(settings.endpoints))
            if collector := settings.options.otlp_traces_endpoint:
                await stack.enter_async_context(tracing.exporting(collector))
            with Stages() as stages:
                repository = await servable.start(stack, stages, self._api_settings)
            from despina.api.server import serve

            gc.freeze()  # Or each full collection would pause the streams to walk every module.
            await stack.enter_async_context(serve(repository, ports, self._api_settings))
            stack.push_async_callback(servable.stop)  # First, so that open requests are told why.
            if settings.job:
                return await settings.job(repository, ports)
            self._serving = True
            if settings.announce_as_triton:
                for service, port in (
                    ("GRPCInferenceService", ports.grpc),
                    ("HTTPService", ports.http),
                    ("Metrics Service", ports.metrics),
                ):
                    if port:
                        logging.getLogger(__name__).log(
                            max(settings.log_level, logging.INFO),
                            "Started %s at %s",
                            service,
                            port.address,
                        )
            show(servable.describe(time.monotonic() - self._began), ports, self._api_settings)
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                if self._signal == signal.SIGTERM or settings.announce_as_triton:
                    await repository.drain(settings.options.drain_seconds)
            finally:
                self._closing = True


def _prepare_process() -> None:
    # `transformers` imports torch if it finds it, which takes 2 s and 240 MB. Only the engine
    # needs it. Hidden like this, it is missed with a notice, which is of no use to anyone.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Texts come one at a time.
    gc.set_threshold(*_COLLECTOR_THRESHOLDS)
    allow_many_connections()
