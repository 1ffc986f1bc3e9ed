"""The HTTP server: aiohttp, with the middlewares that every API's routes share."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from despina.api import cors, request_log
from despina.api.bodies import RESERVATION, SETTINGS, json_reply
from despina.api.errors import BodyTooLarge, client_message, error_headers
from despina.api.limits import Reservation
from despina.api.ports import BACKLOG, Port
from despina.api.settings import MAX_HEADER_BYTES, SHUTDOWN_GRACE_S, ApiSettings
from despina.errors import DespinaError
from despina.system import tracing
from despina.system.logs import request_id

logger = logging.getLogger(__name__)
# aiohttp would log a traceback for each malformed request, which it answers with a 400.
logger.addFilter(lambda x: not (x.exc_info and isinstance(x.exc_info[1], HttpProcessingError)))

_CLIENT_CLOSED = 499  # nginx's status. It reaches only the log.
# After an early error the rest of the body is read for so long, or the client would see a reset.
_LINGER_S = 30.0
_STATUSES = {
    "UNAUTHENTICATED": 401,
    "NOT_FOUND": 404,
    "INTERNAL": 500,
    "UNSUPPORTED": 501,
    "UNAVAILABLE": 503,
}


def plain_error_reply(error: DespinaError) -> web.Response:
    status = 413 if isinstance(error, BodyTooLarge) else _STATUSES.get(error.code, 400)
    return json_reply({"error": client_message(error)}, status, **error_headers(error))


@dataclass(frozen=True)
class Api:
    """A route table, with the format in which its clients read errors."""

    routes: Iterable[web.RouteDef]
    error_reply: Callable[[DespinaError], web.Response] = plain_error_reply
    public_paths: Collection[str] = ()  # They need no API key.
    other_keys: Mapping[str, str] = field(
        default_factory=dict
    )  # By path: a key that also opens it.


_NO_API = Api([])  # For a request that matches no route.
_APIS = web.AppKey("apis", dict[web.AbstractRoute, Api])
_DRAINING = web.AppKey("draining", asyncio.Event)
# The connections that have yet to send a request, and the timers that will close them.
_SILENT = web.AppKey("silent", dict[web.RequestHandler, asyncio.TimerHandle])


@asynccontextmanager
async def serve_http(
    apis: Iterable[Api], port: Port, settings: ApiSettings, draining: asyncio.Event
) -> AsyncIterator[None]:
    middlewares = [_log_request, _report_errors, _admit, *[_trace] * tracing.is_on()]
    app = web.Application(middlewares=middlewares)
    app[_APIS] = {route: api for api in apis for route in app.add_routes(api.routes)}
    app[SETTINGS], app[_DRAINING], app[_SILENT] = settings, draining, {}
    app.on_response_prepare.append(_add_headers)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        shutdown_timeout=SHUTDOWN_GRACE_S,
        lingering_time=_LINGER_S,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
        auto_decompress=False,  # It would inflate on the event loop, even for a client with no key.
        access_log=None,
        logger=logger,
    )
    await runner.setup()
    loop, timeout_s = asyncio.get_running_loop(), settings.client_timeout_s

    def connect() -> web.RequestHandler:
        assert runner.server
        connection = runner.server()
        app[_SILENT][connection] = loop.call_later(timeout_s, close_silent, connection)
        return connection

    def close_silent(connection: web.RequestHandler) -> None:
        del app[_SILENT][connection]
        connection.force_close()

    listener, tls = port.listen(), settings.http_tls
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that has stopped reading.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(timeout_s * 1000))
    try:
        with closing(await loop.create_server(connect, sock=listener, backlog=BACKLOG, ssl=tls)):
            yield
    finally:
        await runner.cleanup()


@web.middleware
async def _log_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    request_log.set_id(request.headers.get("X-Request-Id", ""))
    status, began = _CLIENT_CLOSED, time.monotonic()
    try:
        response = await handler(request)
        status = response.status
        return response
    finally:
        if request.app[SETTINGS].log_requests:
            route = f"{request.method} {request.rel_url.raw_path}"
            request_log.log_end(route, "cancelled" if status == _CLIENT_CLOSED else status, began)


@web.middleware
async def _report_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        message = "There is no such route. OpenAI's are under /v1, KServe's under /v2."
        return json_reply({"error": message}, 404)
    except web.HTTPMethodNotAllowed as error:
        allowed = ", ".join(sorted(error.allowed_methods))
        return json_reply({"error": f"This route takes {allowed}."}, 405, Allow=allowed)
    except Exception as error:
        if request.transport is None or request.transport.is_closing():
            return web.Response(status=_CLIENT_CLOSED)
        if request.writer.output_size:
            raise  # A stream has begun, so aiohttp logs this and closes the connection.
        if isinstance(error, DespinaError):
            return _api_of(request).error_reply(error)
        logger.exception("%s %r failed.", request.method, request.path[:200])
        return json_reply({"error": "The server failed. See its log."}, 500)


@web.middleware
async def _admit(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Checks the key and the declared size, before any of the body is read."""
    if timer := request.app[_SILENT].pop(request.protocol, None):
        timer.cancel()
    settings, api = request.app[SETTINGS], _api_of(request)
    if cors.is_preflight(request, settings.allowed_origins):  # A browser sends it with no key.
        return cors.preflight_reply(request)
    if request.path not in api.public_paths:
        authorization = request.headers.get("Authorization", "")
        if settings.is_key(key := request.headers.get("X-Api-Key", "")):  # As Anthropic has it.
            authorization = f"Bearer {key}"
        settings.check_key(authorization, api.other_keys.get(request.path, ""))
    if (request.content_length or 0) > settings.max_body_bytes:
        raise BodyTooLarge(settings.max_body_bytes)
    with Reservation() as request[RESERVATION]:
        return await handler(request)


@web.middleware
async def _trace(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Probes and scrapes, which would drown the requests, are GETs."""
    if request.method != "POST" or not (resource := request.match_info.route.resource):
        return await handler(request)
    with tracing.request_span(f"POST {resource.canonical}", request.headers) as span:
        span.set_attribute("gen_ai.request.id", request_id.get())
        return await handler(request)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if chosen_id := request_id.get():
        response.headers["X-Request-Id"] = chosen_id
    cors.add_headers(request, response, request.app[SETTINGS].allowed_origins)
    if request.app[_DRAINING].is_set():  # So that the client's next request goes elsewhere.
        response.force_close()
        response.headers["Connection"] = "close"


def _api_of(request: web.Request) -> Api:
    return request.app[_APIS].get(request.match_info.route, _NO_API)
