"""A repository whose models come from folders, and may be loaded and unloaded while it serves."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from despina.cluster.launch.progress import Stages
from despina.errors import DespinaError, InvalidRequest, NotFound, StartupError
from despina.protocol.messages import Progress
from despina.repository.ensemble.model import Ensemble
from despina.repository.files.backends import LLM_BACKENDS
from despina.repository.files.checking import check_sources, step_names
from despina.repository.files.folders import model_folders
from despina.repository.files.overrides import check_override
from despina.repository.files.sources import Source, read_source
from despina.repository.loading import Loaded, Loader
from despina.repository.registry import Listing, Repository
from despina.system.diagnostics import raise_faults
from despina.system.spelling import did_you_mean, quoted

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RepositorySettings:
    roots: list[Path]
    explicit: bool = False  # Clients may load and unload; only `load_first` is loaded at start.
    load_first: Collection[str] = ()  # "*" is all.
    auto_complete: bool = True
    exit_on_error: bool = True
    strict_readiness: bool = True
    drain_s: float = 30.0  # How long unloading waits for running requests.
    engine: Mapping[str, Any] = field(default_factory=dict)  # Overrides each LLM's parameters.
    host: str = "127.0.0.1"  # Where the engines of other servers can fetch KV.


class ManagedRepository(Repository):
    def __init__(self, settings: RepositorySettings) -> None:
        super().__init__()
        self._settings = settings
        self._loader = Loader(self, settings.engine, settings.auto_complete, settings.host)
        self._loaded: dict[str, Loaded] = {}
        self._absent: dict[str, list[Listing]] = {}  # Loading, unloading, unloaded or failed.
        self._failed_at_start: set[str] = set()
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._background: set[asyncio.Task[Any]] = set()

    @property
    def ready(self) -> bool:
        if not self._settings.strict_readiness:
            return not self.draining.is_set()
        return not self._failed_at_start and super().ready

    def index(self) -> list[Listing]:
        listed = super().index()
        for name in {*self._folders(), *self._absent} - self.models.keys():
            listed += self._absent.get(name, [Listing(name)])
        return sorted(listed, key=lambda each: each.name)

    async def start(self, stages: Stages) -> None:
        """Raises `StartupError`. Call `close` even then."""
        settings, folders = self._settings, self._folders()
        everything = not settings.explicit or "*" in settings.load_first
        if unknown := set(settings.load_first) - {"*", *folders}:
            raise StartupError(f"--load-model: {_no_folder(min(unknown), folders)}")
        sources = self._read(folders, folders if everything else settings.load_first, {})
        if settings.exit_on_error:
            raise_faults(
                "The repository", (f for each in sources.values() for f in each.diagnostics)
            )
        self._loader.stages = stages
        stages.show(Progress("Loading models"))
        failures = await self._load_all(sources, sources.keys())
        self._failed_at_start = set(failures)
        if failures and settings.exit_on_error:
            raise StartupError("\n".join(map(str, failures.values())))
        for failure in failures.values():
            logger.error("%s", failure)

    async def load(self, name: str, config_json: str = "") -> None:
        """A model that is loaded already is replaced, but only once the new one works."""
        if not self._settings.explicit:
            await super().load(name)
        folders = self._folders()
        if name not in folders:
            raise NotFound(_no_folder(name, folders))
        sources = self._read(folders, [name], {name: config_json})
        fresh = {name} | (sources.keys() - self.models.keys())
        # It goes on even if the client leaves, as clients with short timeouts do.
        failures = await asyncio.shield(self._in_background(self._load_all(sources, fresh)))
        if failures:
            raise InvalidRequest(self._without_paths("\n".join(map(str, failures.values()))))

    async def unload(self, name: str, with_steps: bool = False) -> None:
        """New requests are refused at once. Running ones have some time to finish."""
        if not self._settings.explicit:
            await super().unload(name)
        if name not in self._loaded and name not in (folders := self._folders()):
            raise NotFound(_no_folder(name, folders))
        async with self._turns[name]:
            self._failed_at_start.discard(name)
            if loaded := self._loaded.pop(name, None):
                del self.models[name]
                self.llms.pop(name, None)
                self._in_background(self._retire(name, loaded, with_steps))

    async def close(self) -> None:
        for task in self._background:
            task.cancel()
        closing = [loaded.resources.aclose() for loaded in self._loaded.values()]
        self._loaded.clear()
        await asyncio.gather(*self._background, *closing, return_exceptions=True)
        self._loader.forks.close()

    def _folders(self) -> dict[str, Path]:
        return model_folders(self._settings.roots)

    def _read(
        self, folders: Mapping[str, Path], names: Collection[str], configs: Mapping[str, str]
    ) -> dict[str, Source]:
        """Those models, and the steps of the ensembles among them, checked."""
        sources: dict[str, Source] = {}
        unread = list(names)
        while unread:
            if (name := unread.pop(0)) in folders and name not in sources:
                sources[name] = read_source(folders[name], configs.get(name, ""))
                if configs.get(name):
                    check_override(sources[name])
                unread += step_names(sources[name])
        check_sources(sources, folders)
        return sources

    async def _load_all(
        self, sources: Mapping[str, Source], fresh: Collection[str]
    ) -> dict[str, DespinaError]:
        """All at once, but each ensemble after its steps. Gives the failures."""
        failures: dict[str, DespinaError] = {}
        llms = [read_source(folder) for folder in self._folders().values()]
        llms = [source for source in llms if source.kind in LLM_BACKENDS]

        async def load(source: Source) -> None:
            try:
                source.raise_faults()  # A cycle of ensembles would wait for ever.
                for step in step_names(source):
                    if step in tasks:
                        await tasks[step]
                    if step in failures:
                        raise InvalidRequest(f"its step '{step}' did not load.")
                await self._load_one(source, llms)
            except DespinaError as error:
                failures[source.name] = InvalidRequest(
                    f"Model '{source.name}' failed to load: {error}"
                )
                reason = self._without_paths(str(error))
                self._absent[source.name] = [Listing(source.name, "", "UNAVAILABLE", reason)]

        async with asyncio.TaskGroup() as group:
            tasks = {name: group.create_task(load(sources[name])) for name in fresh}
        return failures

    async def _load_one(self, source: Source, llms: list[Source]) -> None:
        name = source.name
        for diagnostic in source.diagnostics:
            logger.log(logging.DEBUG if diagnostic.quiet else logging.WARNING, "%s", diagnostic)
        async with self._turns[name]:
            self._absent[name] = [Listing(name, str(each), "LOADING") for each in source.versions]
            loaded = await self._loader.load(source, llms)
            if old := self._loaded.get(name):
                self._in_background(old.close(self._settings.drain_s))
            self._loaded[name], self.models[name] = loaded, loaded.versions
            self.llms.pop(name, None)
            if loaded.llm:
                self.llms[name] = loaded.llm
            self._failed_at_start.discard(name)

    async def _retire(self, name: str, loaded: Loaded, with_steps: bool) -> None:
        def show(state: str, reason: str = "") -> None:
            self._absent[name] = [Listing(name, v.version, state, reason) for v in loaded.versions]

        show("UNLOADING")
        async with self._turns[name]:  # A reload waits for the memory.
            await loaded.close(self._settings.drain_s)
            show("UNAVAILABLE", "unloaded")
        if with_steps:
            in_use = {step for each in self for step in _steps_of(each.model)}
            for step in _steps_of(loaded.versions[0].model) - in_use:
                await self.unload(step, with_steps)

    def _in_background(self, work: Any) -> asyncio.Task[Any]:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)
        return task

    def _without_paths(self, message: str) -> str:
        """Remove the repository's paths from a message for a client."""
        for root in self._settings.roots:
            message = message.replace(f"{root.absolute()}/", "").replace(f"{root}/", "")
        return message


def _steps_of(model: object) -> set[str]:
    return {step.model for step in model.steps} if isinstance(model, Ensemble) else set()


def _no_folder(name: str, folders: Mapping[str, Path]) -> str:
    return f"The repository has no model {quoted(name)}.{did_you_mean(name, folders)}"
