"""The models that a server offers, by name and version."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from despina.errors import NotFound, Unavailable
from despina.repository.completions import Completions
from despina.repository.custom_metrics import CustomMetrics
from despina.repository.served import ServedModel, wait_while
from despina.system.spelling import did_you_mean, quoted
from despina.text.generator import TextGenerator


@dataclass(frozen=True)
class Listing:
    """A line of the repository's index. A model that was never loaded has only a name."""

    name: str
    version: str = ""
    state: str = ""
    reason: str = ""


class Repository:
    """Its models are fixed. `ManagedRepository` loads and unloads them."""

    def __init__(self) -> None:
        self.llms: dict[str, TextGenerator] = {}  # What the OpenAI routes serve.
        self.aliases: dict[str, str] = {}  # More names for those, with the name that replies give.
        self.models: dict[str, list[ServedModel]] = {}  # Lowest version first.
        self.custom_metrics = CustomMetrics()
        self.draining = asyncio.Event()
        self.completions = Completions(self.llms)
        self.rendezvous_port = 0  # If it is one worker, where a proxy can connect to that.

    def __iter__(self) -> Iterator[ServedModel]:
        for name in sorted(self.models):
            yield from self.models[name]

    @property
    def ready(self) -> bool:
        return not self.draining.is_set() and all(served.model.ready for served in self)

    def is_ready(self, name: str, version: str = "") -> bool:
        try:
            return self.find(name, version).model.ready
        except NotFound:
            return False

    def index(self) -> list[Listing]:
        return [
            Listing(each.name, each.version, "READY")
            if each.model.ready
            else Listing(each.name, each.version, "UNAVAILABLE", "a process or step is down")
            for each in self
        ]

    def versions(self, name: str) -> list[ServedModel]:
        if name not in self.models:
            advice = did_you_mean(name, self.models) or " /v2/repository/index lists the models."
            raise NotFound(f"Request for unknown model: {quoted(name)} is not found.{advice}")
        return self.models[name]

    def find(self, name: str, version: str = "") -> ServedModel:
        """That version of the model, or else its highest ready one. Raises `NotFound`."""
        versions = self.versions(name)
        if not version:
            if len(versions) == 1:
                return versions[0]
            return next((each for each in reversed(versions) if each.model.ready), versions[-1])
        for served in versions:
            if served.version == version:
                return served
        raise NotFound(
            f"Request for unknown model: '{name}' version {quoted(version)} is not found. "
            f"Its versions are {', '.join(each.version for each in versions)}."
        )

    def admit(self, name: str, version: str = "") -> ServedModel:
        """`find` for a client. Models may still call each other while the server drains."""
        self.check_open()
        return self.find(name, version)

    def check_open(self) -> None:
        if self.draining.is_set():
            raise Unavailable("The server is shutting down.")

    async def drain(self, timeout_s: float) -> None:
        """An engine may also work for a proxy, whose requests are waited for too."""
        self.draining.set()
        engines = [each.model.engine for each in self if each.model.engine]
        await wait_while(
            lambda: (
                self.completions.num_open > 0
                or any(served.in_flight for served in self)
                or any(each.stats.running or each.stats.waiting for each in engines)
            ),
            timeout_s,
        )

    async def load(self, name: str, config_json: str = "") -> None:
        raise _fixed()

    async def unload(self, name: str, with_steps: bool = False) -> None:
        raise _fixed()


def _fixed() -> Unavailable:
    return Unavailable(
        "Models can be loaded and unloaded only in a repository that is served with "
        "--model-control-mode=explicit."
    )
