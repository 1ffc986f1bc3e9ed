"""The /v2 routes."""

from contextlib import aclosing, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from despina.api.bodies import EVENT_STREAM_HEADERS, encode_json, json_object, json_reply
from despina.api.kserve import descriptions, generate_format, infer_format
from despina.errors import DespinaError
from despina.repository.config import plain
from despina.repository.model import LONE_FINAL
from despina.repository.registry import Repository
from despina.repository.served import ServedModel


def add_routes(app: web.Application, repository: Repository) -> None:
    routes, router = _Routes(repository), app.router
    router.add_get("/v2", routes.server)
    router.add_get("/v2/health/live", routes.live)
    router.add_get("/v2/health/ready", routes.ready)
    router.add_post("/v2/repository/index", routes.index)
    router.add_get("/v2/models/stats", routes.statistics)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        router.add_get(model, routes.metadata)
        router.add_get(f"{model}/ready", routes.model_ready)
        router.add_get(f"{model}/config", routes.config)
        router.add_get(f"{model}/stats", routes.statistics)
        router.add_post(f"{model}/infer", routes.infer)
        router.add_post(f"{model}/generate", routes.generate)
        router.add_post(f"{model}/generate_stream", routes.generate_stream)


@web.middleware
async def json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Whatever a route does not report in a form of its own is reported in Triton's."""
    try:
        return await handler(request)
    except DespinaError as error:
        return json_reply({"error": str(error)}, descriptions.status_of(error)[0])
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
    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    async def server(self, _: web.Request) -> web.Response:
        return json_reply(descriptions.SERVER)

    async def live(self, _: web.Request) -> web.Response:
        return web.Response()

    async def ready(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._repository.ready else 400)

    async def model_ready(self, request: web.Request) -> web.Response:
        ready = descriptions.model_ready(self._repository, *_named(request))
        return web.Response(status=200 if ready else 400)

    async def index(self, request: web.Request) -> web.Response:
        fields = json_object(await request.read() or b"{}")
        return json_reply(descriptions.index(self._repository, bool(fields.get("ready"))))

    async def metadata(self, request: web.Request) -> web.Response:
        return json_reply(descriptions.metadata(self._repository, *_named(request)))

    async def config(self, request: web.Request) -> web.Response:
        return json_reply(plain(self._served(request).model.config))

    async def statistics(self, request: web.Request) -> web.Response:
        return json_reply(descriptions.statistics(self._repository, *_named(request)))

    async def infer(self, request: web.Request) -> web.Response:
        served = self._served(request)
        asked, binary = infer_format.read_request(await request.read(), request.headers)
        return infer_format.write_response(served, asked, binary, await served.infer_once(asked))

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
        return self._repository.find(*_named(request))


def _named(request: web.Request) -> tuple[str, str]:
    return request.match_info.get("name", ""), request.match_info.get("version", "")
