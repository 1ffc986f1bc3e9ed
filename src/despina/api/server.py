"""Serves a repository over HTTP and gRPC, on the running event loop."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from despina.api import metrics, openai
from despina.api.grpc.calls import serve_grpc
from despina.api.kserve import grpc_service, http_routes
from despina.api.kserve.descriptions import Site
from despina.api.kserve.shared_memory import Regions
from despina.api.ports import BACKLOG, Port, Ports
from despina.repository.registry import Repository

MAX_BODY_BYTES = 64 * 2**20  # After decompression.
SHUTDOWN_GRACE_S = 0.25  # Enough to send what is already answered. The rest is cancelled.


@asynccontextmanager
async def serve(
    repository: Repository, ports: Ports, *, name: str = "triton", allow_shm: bool = False
) -> AsyncIterator[None]:
    """Answer clients until the block is left, which cancels their requests."""
    site = Site(repository, Regions(allowed=allow_shm), name)
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    http_routes.add_routes(app, site)
    openai.add_routes(app, repository.llms)
    metrics.add_routes(app, repository)
    metrics_app = web.Application()
    metrics.add_routes(metrics_app, repository)
    async with AsyncExitStack() as stack:
        if ports.grpc:
            methods, listener = grpc_service.methods(site), ports.grpc.listen()
            await stack.enter_async_context(
                serve_grpc(methods, listener, BACKLOG, SHUTDOWN_GRACE_S)
            )
        if ports.metrics:
            await stack.enter_async_context(_serve_http(metrics_app, ports.metrics))
        if ports.http:  # Scripts watch this port, so it is the last to open.
            await stack.enter_async_context(_serve_http(app, ports.http))
        yield


@asynccontextmanager
async def _serve_http(app: web.Application, port: Port) -> AsyncIterator[None]:
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=SHUTDOWN_GRACE_S
    )
    await runner.setup()
    try:
        await web.SockSite(runner, port.listen(), backlog=BACKLOG).start()
        yield
    finally:
        await runner.cleanup()
