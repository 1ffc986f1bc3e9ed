"""The models that a server offers, by name and version."""

from collections.abc import Iterable, Iterator, Mapping

from despina.errors import NotFound
from despina.repository.served import ServedModel
from despina.repository.signature import quoted
from despina.text.generator import TextGenerator


class Repository:
    def __init__(self, models: Iterable[ServedModel], llms: Mapping[str, TextGenerator]) -> None:
        self.llms = llms  # What the OpenAI routes serve, by the name that their clients use.
        self._versions: dict[str, list[ServedModel]] = {}  # Lowest version first.
        for model in sorted(models, key=lambda each: (each.name, int(each.version))):
            self._versions.setdefault(model.name, []).append(model)

    def __iter__(self) -> Iterator[ServedModel]:
        for versions in self._versions.values():
            yield from versions

    @property
    def ready(self) -> bool:
        return all(served.model.ready for served in self)

    def versions(self, name: str) -> list[ServedModel]:
        if name not in self._versions:
            raise NotFound(
                f"Request for unknown model: {quoted(name)} is not found. "
                f"This server has {', '.join(self._versions)}."
            )
        return self._versions[name]

    def find(self, name: str, version: str = "") -> ServedModel:
        """That version of the model, or else its highest ready one. Raises `NotFound`."""
        versions = self.versions(name)
        if not version:
            return next((each for each in reversed(versions) if each.model.ready), versions[-1])
        for served in versions:
            if served.version == version:
                return served
        raise NotFound(
            f"Request for unknown model: '{name}' version {quoted(version)} is not found. "
            f"Its versions are {', '.join(each.version for each in versions)}."
        )
