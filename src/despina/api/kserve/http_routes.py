"""The /v2 routes."""

from contextlib import aclosing, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from despina.api.bodies import (
    BODY_ERRORS,
    EVENT_STREAM_HEADERS,
    as_error,
    encode_json,
    json_object,
    json_reply,
)
from despina.api.kserve import descriptions, generate_format, infer_format
from despina.api.kserve.descriptions import Site
from despina.errors import DespinaError, InvalidRequest
from despina.repository.config import plain
from despina.repository.model import LONE_FINAL
from despina.repository.served import ServedModel


def add_routes(app: web.Application, site: Site) -> None:
    """These also answer for every path that no other route takes."""
    routes, model, region = _Routes(site), "/v2/models/{name}", "/v2/systemsharedmemory"
    table: list[tuple[str, str, Handler]] = [
        ("GET", "/v2", routes.server),
        ("GET", "/v2/health/live", routes.live),
        ("GET", "/v2/health/ready", routes.ready),
        ("POST", "/v2/repository/index", routes.index),
        ("POST", "/v2/repository/models/{name}/{action:load|unload}", routes.manage),
        ("POST", region + "/region/{name}/register", routes.register_region),
        ("GET", "/v2/models/stats", routes.statistics),
    ]
    for path in (region, region + "/region/{name}"):
        table.append(("GET", f"{path}/status", routes.region_status))
        table.append(("POST", f"{path}/unregister", routes.unregister_region))
    for path in (model, model + "/versions/{version}"):
        table += [
            ("POST", f"{path}/infer", routes.infer),  # They are tried in this order.
            ("POST", f"{path}/generate", routes.generate),
            ("POST", f"{path}/generate_stream", routes.generate_stream),
            ("GET", path, routes.metadata),
            ("GET", f"{path}/ready", routes.model_ready),
            ("GET", f"{path}/config", routes.config),
            ("GET", f"{path}/stats", routes.statistics),
        ]
    app.add_routes(web.route(method, path, _reporting_errors(run)) for method, path, run in table)
    app.router.add_route("*", "/{anything:.*}", _no_route)


def _reporting_errors(handler: Handler) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except (DespinaError, *BODY_ERRORS) as raised:
            error, status = as_error(raised, request)
            return json_reply({"error": str(error)}, status or descriptions.http_status(error))

    return handle


async def _no_route(request: web.Request) -> web.Response:
    allowed: set[str] = set()
    for resource in request.app.router.resources():
        allowed |= (await resource.resolve(request))[1] - {"*"}
    if allowed:
        return json_reply({"error": f"This route takes {', '.join(sorted(allowed))}."}, 405)
    problem = "There is no such route. OpenAI's are under /v1, KServe's under /v2."
    return json_reply({"error": problem}, 404)


class _Routes:
    def __init__(self, site: Site) -> None:
        self._site, self._repository, self._regions = site, site.repository, site.regions

    async def server(self, _: web.Request) -> web.Response:
        return json_reply(self._site.metadata())

    async def live(self, _: web.Request) -> web.Response:
        return web.Response()

    async def ready(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._repository.ready else 400)

    async def model_ready(self, request: web.Request) -> web.Response:
        ready = self._repository.is_ready(*_named(request))
        return web.Response(status=200 if ready else 400)

    async def index(self, request: web.Request) -> web.Response:
        fields = json_object(await request.read() or b"{}")
        return json_reply(descriptions.index(self._repository, bool(fields.get("ready"))))

    async def manage(self, request: web.Request) -> web.Response:
        parameters = json_object(await request.read() or b"{}").get("parameters", {})
        if not isinstance(parameters, dict):
            raise InvalidRequest("must be a JSON object.", param="parameters")
        act = self._site.load if request.match_info["action"] == "load" else self._site.unload
        await act(request.match_info["name"], parameters)
        return web.Response()

    async def region_status(self, request: web.Request) -> web.Response:
        return json_reply(self._regions.status(request.match_info.get("name", "")))

    async def register_region(self, request: web.Request) -> web.Response:
        fields = json_object(await request.read())
        place = fields.get("key"), fields.get("offset", 0), fields.get("byte_size")
        self._regions.register(request.match_info["name"], *place)
        return web.Response()

    async def unregister_region(self, request: web.Request) -> web.Response:
        self._regions.unregister(request.match_info.get("name", ""))
        return web.Response()

    async def metadata(self, request: web.Request) -> web.Response:
        return json_reply(descriptions.metadata(self._repository, *_named(request)))

    async def config(self, request: web.Request) -> web.Response:
        return json_reply(plain(self._repository.find(*_named(request)).model.config))

    async def statistics(self, request: web.Request) -> web.Response:
        return json_reply(descriptions.statistics(self._repository, *_named(request)))

    async def infer(self, request: web.Request) -> web.Response:
        served = self._served(request)
        served.require_unary()
        exchange = infer_format.Exchange(await request.read(), request.headers, self._regions)
        reply = exchange.reply(served, await served.infer_once(exchange.request))
        if "Accept-Encoding" in request.headers:
            reply.enable_compression()
        return reply

    async def generate(self, request: web.Request) -> web.Response:
        served = self._served(request)
        asked = generate_format.read_request(await request.read(), served)
        body = generate_format.write_response(served, asked, await served.infer_once(asked))
        return web.Response(body=body, content_type="application/json")

    async def generate_stream(self, request: web.Request) -> web.StreamResponse:
        """The first response settles the status. Later errors are events."""
        served = self._served(request)
        asked = generate_format.read_request(await request.read(), served)
        reply = web.StreamResponse(headers=EVENT_STREAM_HEADERS)
        with suppress(ConnectionError):  # The client has left.
            async with aclosing(served.infer(asked)) as responses:
                async for response in responses:
                    if not reply.prepared:
                        if response.error:
                            raise response.error
                        await reply.prepare(request)
                    if response.error:
                        event = encode_json({"error": str(response.error)})
                    elif response is LONE_FINAL:
                        break
                    else:
                        event = generate_format.write_response(served, asked, response)
                    await reply.write(b"data: %b\n\n" % event)
        return reply

    def _served(self, request: web.Request) -> ServedModel:
        return self._repository.admit(*_named(request))


def _named(request: web.Request) -> tuple[str, str]:
    return request.match_info.get("name", ""), request.match_info.get("version", "")
