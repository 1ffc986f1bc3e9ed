"""The /v2 routes."""

from contextlib import aclosing

from aiohttp import web

from despina.api.bodies import (
    encode_json,
    event_stream,
    json_object,
    json_reply,
    read_body,
    reply_in_pieces,
    write_pieces,
)
from despina.api.errors import client_message
from despina.api.http_server import Api
from despina.api.kserve import descriptions, generate_format, infer_format
from despina.api.kserve.descriptions import Service
from despina.errors import InvalidRequest
from despina.repository.config import plain
from despina.repository.model import LONE_FINAL
from despina.repository.served import ServedModel


def api(service: Service) -> Api:
    routes, name = _Routes(service), "{name:[^/]+}"
    system, cuda = "/v2/systemsharedmemory", "/v2/cudasharedmemory"
    table = [
        web.get("/v2", routes.server),
        web.get("/v2/health/live", routes.live),
        web.get("/v2/health/ready", routes.ready),
        web.get("/v2/models/stats", routes.statistics),
        web.post("/v2/repository/index", routes.index),
        web.post(f"/v2/repository/models/{name}/{{action:load|unload}}", routes.manage),
        web.post(f"{system}/region/{name}/register", routes.register_region),
    ]
    for region in ("", f"/region/{name}"):
        table += [
            web.get(f"{system}{region}/status", routes.region_status),
            web.post(f"{system}{region}/unregister", routes.unregister_region),
            web.get(f"{cuda}{region}/{{action:status}}", routes.cuda),
            web.post(f"{cuda}{region}/{{action:register|unregister}}", routes.cuda),
        ]
    for model in (f"/v2/models/{name}", f"/v2/models/{name}/versions/{{version}}"):
        table += [
            web.post(f"{model}/infer", routes.infer),
            web.post(f"{model}/generate", routes.generate),
            web.post(f"{model}/generate_stream", routes.generate_stream),
            web.get(model, routes.metadata),
            web.get(f"{model}/ready", routes.model_ready),
            web.get(f"{model}/config", routes.config),
            web.get(f"{model}/stats", routes.statistics),
        ]
    return Api(table, public_paths={"/v2/health/live", "/v2/health/ready"})


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._repository = service.repository
        self._regions = service.regions

    async def server(self, _: web.Request) -> web.Response:
        return json_reply(self._service.metadata())

    async def live(self, _: web.Request) -> web.Response:
        return web.Response()

    async def ready(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._repository.ready else 400)

    async def model_ready(self, request: web.Request) -> web.Response:
        ready = self._repository.is_ready(*_named(request))
        return web.Response(status=200 if ready else 400)

    async def index(self, request: web.Request) -> web.Response:
        fields = json_object(await read_body(request) or b"{}")
        return json_reply(descriptions.index(self._repository, bool(fields.get("ready"))))

    async def manage(self, request: web.Request) -> web.Response:
        parameters = json_object(await read_body(request) or b"{}").get("parameters", {})
        if not isinstance(parameters, dict):
            raise InvalidRequest("must be a JSON object.", param="parameters")
        act = self._service.load if request.match_info["action"] == "load" else self._service.unload
        await act(request.match_info["name"], parameters)
        return web.Response()

    async def region_status(self, request: web.Request) -> web.Response:
        return json_reply(self._regions.status(request.match_info.get("name", "")))

    async def register_region(self, request: web.Request) -> web.Response:
        fields = json_object(await read_body(request))
        place = fields.get("key"), fields.get("offset", 0), fields.get("byte_size")
        self._regions.register(request.match_info["name"], *place)
        return web.Response()

    async def unregister_region(self, request: web.Request) -> web.Response:
        self._regions.unregister(request.match_info.get("name", ""))
        return web.Response()

    async def cuda(self, request: web.Request) -> web.Response:
        """No region is ever registered."""
        if request.match_info["action"] == "register":
            self._service.refuse_cuda_memory()
        return json_reply([]) if request.match_info["action"] == "status" else web.Response()

    async def metadata(self, request: web.Request) -> web.Response:
        return json_reply(descriptions.metadata(self._repository, *_named(request)))

    async def config(self, request: web.Request) -> web.Response:
        return json_reply(plain(self._repository.find(*_named(request)).model.config))

    async def statistics(self, request: web.Request) -> web.Response:
        return json_reply(descriptions.statistics(self._repository, *_named(request)))

    async def infer(self, request: web.Request) -> web.StreamResponse:
        served = self._served(request)
        served.require_unary()
        exchange = infer_format.Exchange(served, self._regions)
        asked = await exchange.read(await read_body(request), request.headers)
        response = await served.infer_once(self._service.log_prompt(asked))
        return await reply_in_pieces(request, *await exchange.write(response), compress=True)

    async def generate(self, request: web.Request) -> web.StreamResponse:
        served = self._served(request)
        asked = await generate_format.read_request(await read_body(request), served)
        response = await served.infer_once(self._service.log_prompt(asked))
        pieces = await generate_format.write_response(served, asked, response)
        return await reply_in_pieces(
            request, pieces, {"Content-Type": "application/json"}, compress=False
        )

    async def generate_stream(self, request: web.Request) -> web.StreamResponse:
        """The first response settles the status. Later errors are events."""
        served = self._served(request)
        asked = await generate_format.read_request(await read_body(request), served)
        events = event_stream()
        async with aclosing(served.infer(self._service.log_prompt(asked))) as responses:
            async for response in responses:
                if response.error:
                    if not events.prepared:
                        raise response.error
                    event = [encode_json({"error": client_message(response.error)})]
                elif response is LONE_FINAL:
                    break
                else:
                    event = await generate_format.write_response(served, asked, response)
                await events.prepare(request)
                await write_pieces(events, [b"data: ", *event, b"\n\n"])
        return events

    def _served(self, request: web.Request) -> ServedModel:
        return self._repository.admit(*_named(request))


def _named(request: web.Request) -> tuple[str, str]:
    return request.match_info.get("name", ""), request.match_info.get("version", "")
