"""From a model's source to a running model."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from despina.cluster.deployment import Deployment, Part
from despina.cluster.launch.placement import LocalRank, local_ranks_of
from despina.cluster.launch.progress import Stages
from despina.errors import StartupError
from despina.models.weights.checkpoint import config_of
from despina.repository.classification import Labels, read_labels
from despina.repository.ensemble.model import Ensemble
from despina.repository.ensemble.plan import plan, stages_for
from despina.repository.files.backends import LLM_BACKENDS, RUNTIMES
from despina.repository.files.sources import Source
from despina.repository.files.validation import check_tensors
from despina.repository.llm.engine_files import read_llm_options
from despina.repository.llm.features import Features
from despina.repository.llm.models import TokenModel
from despina.repository.llm.pooling import PoolingModel
from despina.repository.llm.text_backends import TEXT_BACKENDS
from despina.repository.model import Model
from despina.repository.python.environments import environment_path, forks_in
from despina.repository.python.forks import ForkServer
from despina.repository.python.model import PythonModel
from despina.repository.registry import Repository
from despina.repository.served import ServedModel, wait_while
from despina.text.deployed import start_with_tokenizer, text_generator
from despina.text.generator import TextGenerator

logger = logging.getLogger(__name__)


@dataclass
class Loaded:
    """All served versions of one model."""

    versions: list[ServedModel] = field(default_factory=list)
    llm: TextGenerator | None = None
    resources: AsyncExitStack = field(default_factory=AsyncExitStack)

    async def close(self, drain_s: float) -> None:
        try:
            await wait_while(lambda: any(each.in_flight for each in self.versions), drain_s)
        finally:
            await self.resources.aclose()


class Loader:
    def __init__(
        self,
        repository: Repository,
        engine_overrides: Mapping[str, Any],
        auto_complete: bool,
        host: str,
    ) -> None:
        self.forks, self.stages = ForkServer(), Stages(quiet=True)
        self._repository, self._overrides = repository, engine_overrides
        self._auto_complete, self._host = auto_complete, host
        self._one_llm_at_a_time = asyncio.Lock()  # Each sizes its cache by the free memory.
        self._started_llms: set[str] = set()

    async def load(self, source: Source, other_llms: Iterable[Source]) -> Loaded:
        """An ensemble's steps are loaded already. `other_llms` are all in the repository."""
        source.raise_faults()
        loaded = Loaded()
        try:
            if source.kind in LLM_BACKENDS:
                model: Model = await self._llm(source, other_llms, loaded)
            elif source.kind == "ensemble":
                model = self._ensemble(source)
            forks = await self._own_forks(source, loaded) or self.forks
            for version in source.versions:
                if source.kind in RUNTIMES:
                    model = await self._python(source, version, forks, loaded)
                loaded.versions.append(ServedModel(model, version, self._labels(source, model)))
        except BaseException:
            await loaded.resources.aclose()
            raise
        return loaded

    async def _own_forks(self, source: Source, loaded: Loaded) -> ForkServer | None:
        if (path := environment_path(source)) and path.exists():
            try:
                return await loaded.resources.enter_async_context(forks_in(path))
            except StartupError as error:
                logger.warning(
                    "Model '%s' runs with the packages beside despina. %s", source.name, error
                )
        return None

    def _labels(self, source: Source, model: Model) -> Labels:
        """An ensemble's output has its own labels, or else those of the step that gives it."""
        inherited = {
            step.outputs[name]: labels
            for step in (model.steps if isinstance(model, Ensemble) else ())
            for name, labels in self._repository.find(step.model, step.version).labels.items()
            if name in step.outputs
        }
        try:
            return inherited | read_labels(model.config, source.folder)
        except OSError as error:
            logger.warning("Model '%s' has no labels: label_filename: %s", source.name, error)
            return inherited

    async def _python(
        self, source: Source, version: int, forks: ForkServer, loaded: Loaded
    ) -> Model:
        model = PythonModel(source, version, forks, self._repository)
        await loaded.resources.enter_async_context(model.running(auto_complete=self._auto_complete))
        check_tensors(source, model.config)
        source.raise_faults()
        return model

    def _ensemble(self, source: Source) -> Model:
        config, loaded = source.config, self._repository.models
        steps = plan(source, {name: versions[-1].model.config for name, versions in loaded.items()})
        source.raise_faults()
        for step in steps:
            self._repository.find(step.model, step.version)
        stages = stages_for(steps, [each.name for each in config.output])
        config.ClearField("model_transaction_policy")
        if len(stages) > 1:
            config.model_transaction_policy.decoupled = True
        return Ensemble(config, steps, self._repository)

    async def _llm(self, source: Source, others: Iterable[Source], loaded: Loaded) -> Model:
        options = read_llm_options(source)
        async with self._one_llm_at_a_time:
            others = [each for each in others if each.name != source.name]
            part = Part(
                host=self._host, neighbours=await asyncio.to_thread(self._local_ranks, others)
            )
            plan = options.plan(source.name, self._overrides)
            deployment = Deployment(plan, part, loaded.resources, self.stages)
            text_backend = (
                PoolingModel if source.kind == "pooling" else TEXT_BACKENDS.get(source.kind)
            )
            needed = text_backend or options.tokenizer or plan.workers[0].settings.lora_modules
            tokenizer = await start_with_tokenizer(deployment, optional=not needed)
            self._started_llms.add(source.name)
            loaded.resources.callback(self._started_llms.discard, source.name)
        engine = deployment.pool()
        for warning in engine.info.warnings:
            logger.warning("Model '%s': %s", source.name, warning)
        loaded.llm = (
            await text_generator(tokenizer, engine, deployment.checkpoint) if tokenizer else None
        )
        if text_backend and loaded.llm:
            return text_backend(source.config, loaded.llm)
        return TokenModel(source.config, engine, Features(engine, tokenizer), options)

    def _local_ranks(self, llms: list[Source]) -> list[LocalRank]:
        """The other LLMs' ranks. Those on GPUs count only until they have taken their memory."""
        found = []
        for source in llms:
            with suppress(StartupError):  # It will say so itself, when its turn comes.
                options = read_llm_options(source)
                plan = options.plan(source.name, self._overrides)
                config = config_of(options.checkpoint, plan.workers[0].settings)
                found += [
                    each
                    for each in local_ranks_of(plan, [config] * len(plan.workers))
                    if each.gpu is None or source.name not in self._started_llms
                ]
        return found
