"""The engines that serve one model, and how requests are shared among them."""

import os
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Literal

from despina.errors import StartupError
from despina.protocol.messages import Address
from despina.protocol.settings import MAX_RANKS, EngineSettings

Role = Literal["context", "generation"]
RouterKind = Literal["round_robin", "least_requests", "least_tokens", "prefix"]


@dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    name: str
    model: str | None  # A file for the proxy alone need name none.
    settings: EngineSettings = field(default_factory=EngineSettings)
    roles: tuple[Role, ...] = ("generation",)  # A generation worker can also prefill.
    tokenizer: str | None = None
    url: Address | None = None  # Where it also serves HTTP by itself.
    gpus: tuple[int, ...] = ()  # For each rank, unless they are to be taken in turn.


@dataclass(frozen=True, kw_only=True)
class Plan:
    workers: list[WorkerPlan]
    routers: dict[Role, RouterKind] = field(default_factory=lambda: {"generation": "prefix"})
    max_local_prefill: int = 0  # Prompts with no more uncached tokens skip the context side.
    max_retries: int = 1
    first_token_timeout_s: float | None = None

    @property
    def first_ranks(self) -> list[int]:
        """Each worker's first global rank, and then the total. A worker's ranks are consecutive."""
        return list(accumulate((each.settings.num_ranks for each in self.workers), initial=0))

    @property
    def num_ranks(self) -> int:
        return self.first_ranks[-1]

    def locate_rank(self, rank: int) -> tuple[int, int]:
        """For a global rank: the index of its worker, and its rank within that worker."""
        index = max(index for index, first in enumerate(self.first_ranks) if first <= rank)
        return index, rank - self.first_ranks[index]


def replicated(
    model: str, settings: EngineSettings, replicas: int = 1, tokenizer: str | None = None
) -> Plan:
    if type(replicas) is not int or not 1 <= replicas * settings.num_ranks <= MAX_RANKS:
        raise StartupError(f"replicas must be at least 1, with up to {MAX_RANKS} ranks in all.")
    return Plan(
        workers=[
            WorkerPlan(name=f"engine-{index}", model=model, settings=settings, tokenizer=tokenizer)
            for index in range(replicas)
        ]
    )


def served_name(model: str) -> str:
    """The hub's name for it, or the folder's."""
    folder = Path(model).expanduser()
    name = Path(os.path.normpath(folder.absolute())).name if folder.is_dir() else model
    return name.encode(errors="replace").decode()  # A file's need not be valid Unicode.
