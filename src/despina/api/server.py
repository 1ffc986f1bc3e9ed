"""Serves a repository over HTTP and gRPC, on the running event loop."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from despina.api import metrics, openai, status
from despina.api.bodies import json_reply
from despina.api.grpc.calls import serve_grpc
from despina.api.http import Request, Response, Route, Router, serve_http
from despina.api.kserve import grpc_service, http_routes
from despina.api.kserve.descriptions import Site
from despina.api.kserve.shared_memory import Regions
from despina.api.policy import Policy
from despina.api.ports import Ports
from despina.cluster.launch.remote import RENDEZVOUS_ROUTE, rendezvous_key
from despina.repository.registry import Repository


@asynccontextmanager
async def serve(repository: Repository, ports: Ports, policy: Policy) -> AsyncIterator[None]:
    """Answer clients until the block is left, which cancels their requests."""
    site = Site(repository, Regions(allowed=policy.allow_client_shm), policy)
    everything, metrics_alone = Router(policy), Router(policy)
    http_routes.add_routes(everything, site)
    openai.add_routes(everything, repository)
    status.add_routes(everything, repository)
    if repository.rendezvous_port:
        tell = partial(_tell_rendezvous, repository.rendezvous_port)
        everything.add([Route("GET", RENDEZVOUS_ROUTE, tell, other_key=rendezvous_key())])
    for router in (everything, metrics_alone):
        metrics.add_routes(router, repository)
    async with AsyncExitStack() as stack:
        if ports.grpc:
            methods, listener = grpc_service.methods(site), ports.grpc.listen()
            await stack.enter_async_context(
                serve_grpc(methods, grpc_service.HEALTH, policy, listener)
            )
        # Scripts watch the HTTP port, so it is the last to open.
        for router, port in (metrics_alone, ports.metrics), (everything, ports.http):
            if port:
                await stack.enter_async_context(serve_http(router, port.listen()))
        yield


async def _tell_rendezvous(port: int, _: Request) -> Response:
    return json_reply({"port": port})
