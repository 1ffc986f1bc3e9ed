"""Serves a repository over HTTP and gRPC, on the running event loop."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from despina.api import anthropic, metrics, openai, status, training
from despina.api.bodies import json_reply
from despina.api.grpc import standard_services
from despina.api.grpc.calls import serve_grpc
from despina.api.http_server import Api, serve_http
from despina.api.kserve import grpc_service, http_routes
from despina.api.kserve.descriptions import Service
from despina.api.kserve.shared_memory import Regions
from despina.api.llms.models import Models
from despina.api.ports import Ports
from despina.api.settings import ApiSettings
from despina.cluster.launch.remote import RENDEZVOUS_ROUTE, rendezvous_key
from despina.repository.registry import Repository


@asynccontextmanager
async def serve(repository: Repository, ports: Ports, settings: ApiSettings) -> AsyncIterator[None]:
    """Answer clients until the block is left, which cancels their requests."""
    kserve = Service(repository, Regions(allowed=settings.allow_client_shm), settings)
    prometheus, models = metrics.api(repository), Models(repository, settings)
    apis = [
        http_routes.api(kserve),
        openai.api(repository, models, settings),
        anthropic.api(models),
        training.api(models, settings),
        *status.apis(repository, ports, settings),
        prometheus,
    ]
    if repository.rendezvous_port:
        apis.append(_rendezvous_api(repository.rendezvous_port))
    async with AsyncExitStack() as stack:
        if ports.grpc:
            methods = grpc_service.methods(kserve)
            methods |= standard_services.methods(grpc_service.NAME, lambda: repository.ready)
            public = {*grpc_service.HEALTH, standard_services.HEALTH_CHECK}
            server = serve_grpc(methods, public, ports.grpc, settings, repository.draining)
            await stack.enter_async_context(server)
        # Scripts watch the HTTP port, so it is the last to open.
        for served, port in ([prometheus], ports.metrics), (apis, ports.http):
            if port:
                server = serve_http(served, port, settings, repository.draining)
                await stack.enter_async_context(server)
        yield


def _rendezvous_api(port: int) -> Api:
    """Tells a proxy where it can connect to this worker."""

    async def tell(_: web.Request) -> web.Response:
        return json_reply({"port": port})

    return Api([web.get(RENDEZVOUS_ROUTE, tell)], other_keys={RENDEZVOUS_ROUTE: rendezvous_key()})
