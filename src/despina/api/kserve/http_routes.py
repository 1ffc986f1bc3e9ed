"""The /v2 routes."""

from contextlib import aclosing, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from despina.api.bodies import EVENT_STREAM_HEADERS, encode_json, json_object, json_reply
from despina.api.kserve import descriptions, generate_format, infer_format
from despina.api.kserve.descriptions import Site
from despina.errors import DespinaError, InvalidRequest
from despina.repository.config import plain
from despina.repository.model import LONE_FINAL
from despina.repository.served import ServedModel


def add_routes(app: web.Application, site: Site) -> None:
    routes, router = _Routes(site), app.router
    router.add_get("/v2", routes.server)
    router.add_get("/v2/health/live", routes.live)
    router.add_get("/v2/health/ready", routes.ready)
    router.add_post("/v2/repository/index", routes.index)
    router.add_post("/v2/repository/models/{name}/{action:load|unload}", routes.manage)
    for region in ("/v2/systemsharedmemory", "/v2/systemsharedmemory/region/{name}"):
        router.add_get(f"{region}/status", routes.region_status)
        router.add_post(f"{region}/unregister", routes.unregister_region)
    router.add_post("/v2/systemsharedmemory/region/{name}/register", routes.register_region)
    router.add_get("/v2/models/stats", routes.statistics)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        router.add_post(f"{model}/infer", routes.infer)  # Routes are tried in this order.
        router.add_get(model, routes.metadata)
        router.add_get(f"{model}/ready", routes.model_ready)
        router.add_get(f"{model}/config", routes.config)
        router.add_get(f"{model}/stats", routes.statistics)
        router.add_post(f"{model}/generate", routes.generate)
        router.add_post(f"{model}/generate_stream", routes.generate_stream)


@web.middleware
async def json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Whatever a route does not report in a form of its own is reported in Triton's."""
    try:
        return await handler(request)
    except DespinaError as error:
        return json_reply({"error": str(error)}, descriptions.http_status(error))
    except web.HTTPRequestEntityTooLarge as error:
        problem, status = f"The body is over {request.client_max_size} bytes.", error.status
    except web.HTTPMethodNotAllowed as error:
        problem, status = f"This route takes {', '.join(sorted(error.allowed_methods))}.", 405
    except web.HTTPNotFound:
        problem, status = "There is no such route. OpenAI's are under /v1, KServe's under /v2.", 404
    except web.RequestPayloadError:
        problem, status = "The body is cut short, or is not encoded as its headers say.", 400
    return json_reply({"error": problem}, status)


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
