"""What a server can be started on: a checkpoint, or a model repository."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import AsyncExitStack
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from despina.api.ports import Ports
from despina.cli import banner
from despina.cluster.progress import Stages
from despina.errors import StartupError, Unavailable
from despina.settings import EngineSettings
from despina.text.generator import TextGenerator
from despina.text.local import local_llm

if TYPE_CHECKING:
    from despina.repository.managed import RepositorySettings
    from despina.repository.registry import Repository


class Target(Protocol):
    async def start(self, stack: AsyncExitStack, stages: Stages) -> "Repository": ...

    def print_banner(self, ports: Ports, elapsed_s: float) -> None: ...

    async def wait_for_failure(self) -> None:
        """Raises when the server has no reason to go on."""

    async def stop(self) -> None: ...


class Checkpoint:
    def __init__(
        self, model: str, engine: EngineSettings, name: str | None, tokenizer: str | None = None
    ) -> None:
        self._model, self._settings, self._tokenizer = model, engine, tokenizer
        if name is None:
            folder = Path(model).expanduser()
            name = Path(os.path.normpath(folder.absolute())).name if folder.is_dir() else model
        elif not name.strip():
            raise StartupError("--served-model-name is empty. Give a name, or leave the flag out.")
        self._name = name.encode(errors="replace").decode()  # A file's need not be valid Unicode.

    async def start(self, stack: AsyncExitStack, stages: Stages) -> "Repository":
        tokenizer, self._engine = await stack.enter_async_context(
            local_llm(
                self._model,
                self._settings,
                stages,
                tokenizer=self._tokenizer,
                meanwhile=lambda: import_module("despina.api.server"),
            )
        )
        from despina.repository.builtin import checkpoint_repository

        assert tokenizer
        self._llm = TextGenerator(tokenizer, self._engine)
        return checkpoint_repository(self._name, self._llm)

    def print_banner(self, ports: Ports, elapsed_s: float) -> None:
        banner.of_checkpoint(self._name, self._llm, ports, elapsed_s)

    async def wait_for_failure(self) -> None:
        await self._engine.wait_closed()
        raise Unavailable(
            "The engine's process ended, so the server has stopped. If no cause is printed above, "
            "the system probably ran out of memory: lower --kv-cache-tokens or --max-batch-size."
        )

    async def stop(self) -> None:
        self._engine.close()


class ModelRepository:
    def __init__(self, settings: "RepositorySettings") -> None:
        self._settings = settings

    async def start(self, stack: AsyncExitStack, stages: Stages) -> "Repository":
        from despina.repository.managed import ManagedRepository

        self._repository = ManagedRepository(self._settings)
        stack.push_async_callback(self.stop)
        await self._repository.start(stages)
        return self._repository

    def print_banner(self, ports: Ports, elapsed_s: float) -> None:
        banner.of_repository(self._repository, ports, elapsed_s)

    async def wait_for_failure(self) -> None:
        await asyncio.Event().wait()  # A model that fails leaves the others serving.

    async def stop(self) -> None:
        await self._repository.close()


def engine_settings(fields: Mapping[str, Any], flags: Mapping[str, str]) -> EngineSettings:
    """Errors name the flag: the one in `flags`, or else the field's name with dashes."""
    try:
        return EngineSettings(**fields)
    except StartupError as error:
        field, problem = str(error).split(" ", 1)
        flag = flags.get(field, f"--{field.replace('_', '-')}")
        raise StartupError(f"{flag} {problem}") from None
