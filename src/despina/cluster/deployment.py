"""Starting the part of a plan that this process is responsible for."""

import asyncio
import logging
import socket
import tempfile
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from despina.cluster.config.plan import Plan, WorkerPlan, served_name
from despina.cluster.launch import placement
from despina.cluster.launch.processes import Follower, local_engine, run_follower
from despina.cluster.launch.progress import Stages
from despina.cluster.launch.remote import Remote
from despina.cluster.launch.rendezvous import Rendezvous
from despina.cluster.launch.tasks import Task
from despina.cluster.routing.client import EngineClient
from despina.cluster.routing.pool import WorkerPool
from despina.cluster.routing.worker import Worker
from despina.errors import StartupError
from despina.models.config import read_config
from despina.models.specs import ModelSpec
from despina.models.weights.checkpoint import (
    TEMPLATES_FOLDER,
    config_of,
    is_local,
    locate,
    locate_tokenizer,
)
from despina.protocol.latency import Latencies
from despina.protocol.messages import Address, Progress, RankSpec
from despina.protocol.settings import EngineSettings
from despina.system.logs import current_logging

_LOOPBACK_OF = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}  # By wildcard.


@dataclass(frozen=True, kw_only=True)
class Part:
    """What a process does for a plan. By default, everything."""

    task: Task | None = None  # It leads at most the worker whose first rank is this task's.
    leads: bool = True
    routes: bool = True  # It connects to the workers that it does not lead.
    has_rendezvous: bool = False  # Proxies may connect to those that it leads.
    host: str = "127.0.0.1"  # Where those listen, unless they have a url or a task.
    start_timeout_s: float | None = None
    neighbours: Sequence[placement.LocalRank] = ()  # Ranks of other models, running or to come.

    def led(self, plan: Plan) -> list[int]:
        """The indices of the workers that it leads."""
        if not self.leads:
            return []
        return [plan.locate_rank(self.task.rank)[0]] if self.task else [*range(len(plan.workers))]


class Deployment:
    """Call `prepare`, then `start`. Both raise `StartupError`. Leaving the stack stops it all."""

    model_name: str
    # These folders are set by `prepare`, or by `start` if this process leads no worker.
    checkpoint: Path
    tokenizer: Path

    def __init__(self, plan: Plan, part: Part, stack: AsyncExitStack, stages: Stages) -> None:
        self.settings = plan.workers[0].settings  # For those that the server process applies.
        self._plan, self._part, self._stack, self._stages = plan, part, stack, stages
        self.leads = part.leads
        self._latencies = Latencies()
        self._remotes: list[Remote] = []
        self.workers: dict[int, Worker] = {}  # By their index in the plan.
        self.rendezvous: dict[int, Rendezvous] = {}

    async def prepare(self) -> None:
        plan, part, task = self._plan, self._part, self._part.task
        led = part.led(plan)
        # Each rendezvous opens at once, since other tasks are already waiting for it.
        for index in led if task or part.has_rendezvous else ():
            rendezvous = self.rendezvous[index] = Rendezvous(
                self._host(index), task.rendezvous_port(index) if task else 0
            )
            self._stack.enter_context(rendezvous.open())
        folders = {index: await self._locate(plan.workers[index]) for index in led}
        if led:
            first = plan.workers[led[0]]
            self.model_name, settings = served_name(first.model or ""), first.settings
            self.checkpoint = self.tokenizer = folders[led[0]]
            if first.tokenizer or settings.tokenizer_revision:
                self.tokenizer = await asyncio.to_thread(
                    locate_tokenizer,
                    first.tokenizer or first.model or "",
                    settings.tokenizer_revision or settings.revision,
                )
            if settings.revision and is_local(first.model or ""):
                logging.getLogger(__name__).warning("revision is ignored: the model is a folder.")
        placed = self._rank_settings(folders)
        for index, planned in enumerate(plan.workers):
            if index in folders:
                connect = partial(self._launch, index, folders[index], placed[index])
                self.workers[index] = Worker(planned, connect, self._latencies)
            elif part.routes:
                remote = self._remote(index, wants_tokenizer=not (led or self._remotes))
                self.workers[index] = Worker(
                    planned, remote.connect, self._latencies, is_remote=True
                )
        for index, rendezvous in self.rendezvous.items():
            rendezvous.publish(self.workers[index], self.model_name, self.tokenizer)

    async def start(self) -> None:
        self._stages.show(
            Progress("Starting the engine" if self.leads else "Waiting for the workers")
        )
        try:
            async with asyncio.timeout(self._part.start_timeout_s), asyncio.TaskGroup() as group:
                for worker in self.workers.values():
                    group.create_task(self._stack.enter_async_context(worker.running()))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        except TimeoutError:
            late = [self._plan.workers[i] for i, each in self.workers.items() if not each.ready]
            raise StartupError(
                f"The workers at {', '.join(str(each.url) for each in late)} were not ready after "
                f"{self._part.start_timeout_s:g} s. Start them, or raise --server_start_timeout."
            ) from None
        if not self.leads:
            self._adopt_tokenizer()

    def pool(self) -> WorkerPool:
        """A pool of all workers, or only of the first if this process does not route."""
        if not self._part.routes:
            return self.alone(next(iter(self.workers)))
        return WorkerPool(self._plan, list(self.workers.values()), self._latencies)

    def close(self) -> None:
        """Fails open requests at once."""
        for worker in self.workers.values():
            worker.close()

    def alone(self, index: int) -> WorkerPool:
        settings = self._plan.workers[index].settings
        plan = Plan(workers=[WorkerPlan(name="", model=None, settings=settings)])
        return WorkerPool(plan, [self.workers[index]], self._latencies)

    async def _locate(self, worker: WorkerPlan) -> Path:
        assert worker.model
        find = partial(locate, worker.model, worker.settings, on_progress=self._stages.show_bytes)
        if worker.settings.num_ranks > 1:  # Before the weights are downloaded.
            await asyncio.to_thread(config_of, worker.model, worker.settings)
        return await asyncio.to_thread(find, with_weights=worker.settings.load_format != "dummy")

    def _rank_settings(self, folders: dict[int, Path]) -> dict[int, list[EngineSettings]]:
        """By worker, the settings of each of its ranks that this process starts."""
        plan = self._plan
        configs = {
            index: read_config(folder, plan.workers[index].settings.hf_overrides)
            for index, folder in folders.items()
        }
        for spec in configs.values():
            _check_handoff(plan, spec)
        if task := self._part.task:
            return {
                index: [placement.with_task_placement(plan.workers[index].settings, config, task)]
                for index, config in configs.items()
            }
        local_ranks = placement.local_ranks_of(plan, list(configs.values()))
        firsts = plan.first_ranks
        return {
            index: [
                placement.with_placement(
                    plan.workers[index].settings, own, [*local_ranks, *self._part.neighbours]
                )
                for own in local_ranks[firsts[index] : firsts[index + 1]]
            ]
            for index in configs
        }

    def _launch(
        self, index: int, folder: Path, placed: list[EngineSettings]
    ) -> AbstractAsyncContextManager[EngineClient]:
        planned, host = self._plan.workers[index], self._host(index)
        leader = RankSpec(
            name=planned.name,
            checkpoint=str(folder),
            settings=placed[0],
            logging=current_logging(),
            worker_index=index,
        )

        def follower(rank: int) -> Follower:
            spec = replace(leader, name=f"{planned.name} rank {rank}", rank=rank)
            if self._part.task:
                spec = replace(spec, checkpoint=planned.model, settings=planned.settings)
                return partial(self.rendezvous[index].run_follower, spec)
            reachable = _LOOPBACK_OF.get(host, host)
            return lambda port, report: run_follower(
                replace(spec, settings=placed[rank], leader=Address(reachable, port)), host, report
            )

        followers = [follower(rank) for rank in range(1, planned.settings.num_ranks)]
        is_shown = index == self._part.led(self._plan)[-1]  # The workers keep about the same pace.
        show = self._stages.show if is_shown else _unseen
        return local_engine(leader, followers, host, self._advertised(index), show)

    def _host(self, index: int) -> str:
        task, url = self._part.task, self._plan.workers[index].url
        wanted = url.host if url else self._part.host
        if not task:
            return wanted
        return task.bind_host if wanted in ("127.0.0.1", "localhost") else "0.0.0.0"

    def _advertised(self, index: int) -> str:
        task, url, host = self._part.task, self._plan.workers[index].url, self._host(index)
        if task and task.local_size < task.size:
            return task.rendezvous(index, task.rank, url).host
        if host in _LOOPBACK_OF:
            with suppress(OSError, UnicodeError):  # Some containers cannot find their own name.
                socket.getaddrinfo(name := socket.gethostname(), None)
                return name
        return _LOOPBACK_OF.get(host, host)

    def _remote(self, index: int, *, wants_tokenizer: bool) -> Remote:
        task, url = self._part.task, self._plan.workers[index].url
        address = task.rendezvous(index, self._plan.first_ranks[index], url) if task else url
        assert address
        watchdog_s = self._plan.workers[index].settings.watchdog_seconds
        self._remotes.append(
            Remote(address, watchdog_s, is_url=not task, wants_tokenizer=wants_tokenizer)
        )
        return self._remotes[-1]

    def _adopt_tokenizer(self) -> None:
        """A proxy's machine need not have the checkpoint."""
        info = self._remotes[0].info
        self.model_name = info.model_name
        folder = self._stack.enter_context(tempfile.TemporaryDirectory())
        self.checkpoint = self.tokenizer = Path(folder)
        for name, content in info.tokenizer_files.items():
            is_template = Path(name).parent.name == TEMPLATES_FOLDER
            place = self.tokenizer / TEMPLATES_FOLDER if is_template else self.tokenizer
            place.mkdir(exist_ok=True)
            (place / Path(name).name).write_bytes(content)


def _unseen(_: Progress) -> None:
    pass


def _check_handoff(plan: Plan, spec: ModelSpec) -> None:
    hands_off = any("context" in each.roles for each in plan.workers)
    sizes = {(each.settings.tp_size, each.settings.pp_size) for each in plan.workers}
    if hands_off and len(sizes) > 1 and any(stages > 1 for _, stages in sizes):
        raise StartupError(
            "With pipeline parallelism, KV is handed off from rank to rank. Give all workers the "
            "same tensor_parallel_size and pipeline_parallel_size."
        )
    if hands_off and len(sizes) > 1 and not spec.has_uniform_cache:
        raise StartupError(
            f"The layers of {spec.model_type} keep different things, so its KV is handed off from "
            "rank to rank. Give the context and generation servers one tensor_parallel_size."
        )
