"""What a server can be started on: the workers of a plan, or a model repository."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from importlib import import_module
from typing import TYPE_CHECKING, Protocol

from despina.api.ports import Endpoint, Endpoints, claim_ports
from despina.api.settings import ApiSettings
from despina.cli import banner
from despina.cluster.config.plan import Plan
from despina.cluster.deployment import Deployment, Part
from despina.cluster.launch.progress import Stages
from despina.errors import StartupError
from despina.text.deployed import start_with_tokenizer, text_generator

if TYPE_CHECKING:
    from despina.repository.managed import RepositorySettings
    from despina.repository.registry import Repository


class Servable(Protocol):
    async def start(
        self, stack: AsyncExitStack, stages: Stages, api_settings: ApiSettings
    ) -> "Repository": ...

    def describe(self, elapsed_s: float) -> banner.Banner: ...

    async def stop(self) -> None: ...


class Workers:
    """Those of them that this process leads, and that have a url, also serve there."""

    def __init__(self, plan: Plan, part: Part, names: Sequence[str] = ()) -> None:
        if not all(map(str.strip, names)):
            raise StartupError("--served-model-name is empty. Give a name, or leave the flag out.")
        self._plan, self._part = plan, part
        self._names = [name.encode(errors="replace").decode() for name in names]

    async def start(
        self, stack: AsyncExitStack, stages: Stages, api_settings: ApiSettings
    ) -> "Repository":
        urls = {index: self._plan.workers[index].url for index in self._part.led(self._plan)}
        own_ports = {
            index: stack.enter_context(claim_ports(Endpoints(Endpoint(*url, "urls", "urls"))))
            for index, url in urls.items()
            if url
        }
        deployment = self._deployment = Deployment(self._plan, self._part, stack, stages)
        tokenizer = await start_with_tokenizer(
            deployment, meanwhile=lambda: import_module("despina.api.server")
        )
        from despina.api.server import serve
        from despina.repository.builtin import checkpoint_repository

        assert tokenizer
        names, rendezvous = self._names or [deployment.model_name], deployment.rendezvous
        for index, ports in own_ports.items():
            alone = await text_generator(tokenizer, deployment.alone(index), deployment.checkpoint)
            await stack.enter_async_context(
                serve(
                    checkpoint_repository(names, alone, rendezvous[index].port), ports, api_settings
                )
            )
        llm = await text_generator(tokenizer, deployment.pool(), deployment.checkpoint)
        self._served = names[0], llm
        lone_rendezvous = rendezvous[0].port if rendezvous and len(self._plan.workers) == 1 else 0
        return checkpoint_repository(names, llm, lone_rendezvous)

    def describe(self, elapsed_s: float) -> banner.Banner:
        shown = [self._plan.workers[index] for index in self._deployment.workers]
        return banner.of_checkpoint(*self._served, shown, elapsed_s)

    async def stop(self) -> None:
        self._deployment.close()


class ModelRepository:
    def __init__(self, settings: "RepositorySettings") -> None:
        self._settings = settings

    async def start(
        self, stack: AsyncExitStack, stages: Stages, api_settings: ApiSettings
    ) -> "Repository":
        from despina.repository.managed import ManagedRepository

        self._repository = ManagedRepository(self._settings)
        stack.push_async_callback(self.stop)
        await self._repository.start(stages)
        return self._repository

    def describe(self, elapsed_s: float) -> banner.Banner:
        return banner.of_repository(self._repository, elapsed_s)

    async def stop(self) -> None:
        await self._repository.close()
