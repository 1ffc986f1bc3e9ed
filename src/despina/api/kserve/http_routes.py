"""The /v2 routes."""

from contextlib import aclosing
from itertools import starmap
from typing import Any

from despina.api.bodies import encode_json, json_object, json_reply
from despina.api.http import JSON, Reply, Request, Response, Route, Router
from despina.api.kserve import descriptions, generate_format, infer_format
from despina.api.kserve.descriptions import Site
from despina.api.refusals import wording
from despina.errors import InvalidRequest
from despina.repository.config import plain
from despina.repository.model import LONE_FINAL
from despina.repository.served import ServedModel


def add_routes(router: Router, site: Site) -> None:
    routes, model, region = _Routes(site), "/v2/models/{name}", "/v2/systemsharedmemory"
    table: list[tuple[str, str, Any]] = [
        ("GET", "/v2", routes.server),
        ("POST", "/v2/repository/index", routes.index),
        ("POST", "/v2/repository/models/{name}/{action:load|unload}", routes.manage),
        ("POST", region + "/region/{name}/register", routes.register_region),
        ("GET", "/v2/models/stats", routes.statistics),
    ]
    for path in (region, region + "/region/{name}"):
        table.append(("GET", f"{path}/status", routes.region_status))
        table.append(("POST", f"{path}/unregister", routes.unregister_region))
    table += [
        (method, f"/v2/cudasharedmemory/{{_:(?:region/[^/]+/)?}}{{action:{actions}}}", routes.cuda)
        for method, actions in (("GET", "status"), ("POST", "register|unregister"))
    ]
    for path in (model, model + "/versions/{version}"):
        table += [
            ("POST", f"{path}/infer", routes.infer),
            ("POST", f"{path}/generate", routes.generate),
            ("POST", f"{path}/generate_stream", routes.generate_stream),
            ("GET", path, routes.metadata),
            ("GET", f"{path}/ready", routes.model_ready),
            ("GET", f"{path}/config", routes.config),
            ("GET", f"{path}/stats", routes.statistics),
        ]
    router.add(starmap(Route, table))
    for name, handler in ("live", routes.live), ("ready", routes.ready):
        router.add([Route("GET", f"/v2/health/{name}", handler, needs_key=False)])


class _Routes:
    def __init__(self, site: Site) -> None:
        self._site, self._repository, self._regions = site, site.repository, site.regions

    async def server(self, _: Request) -> Response:
        return json_reply(self._site.metadata())

    async def live(self, _: Request) -> Response:
        return Response()

    async def ready(self, _: Request) -> Response:
        return Response(status=200 if self._repository.ready else 400)

    async def model_ready(self, request: Request) -> Response:
        ready = self._repository.is_ready(*_named(request))
        return Response(status=200 if ready else 400)

    async def index(self, request: Request) -> Response:
        fields = json_object(await request.read() or b"{}")
        return json_reply(descriptions.index(self._repository, bool(fields.get("ready"))))

    async def manage(self, request: Request) -> Response:
        parameters = json_object(await request.read() or b"{}").get("parameters", {})
        if not isinstance(parameters, dict):
            raise InvalidRequest("must be a JSON object.", param="parameters")
        act = self._site.load if request.names["action"] == "load" else self._site.unload
        await act(request.names["name"], parameters)
        return Response()

    async def region_status(self, request: Request) -> Response:
        return json_reply(self._regions.status(request.names.get("name", "")))

    async def register_region(self, request: Request) -> Response:
        fields = json_object(await request.read())
        place = fields.get("key"), fields.get("offset", 0), fields.get("byte_size")
        self._regions.register(request.names["name"], *place)
        return Response()

    async def unregister_region(self, request: Request) -> Response:
        self._regions.unregister(request.names.get("name", ""))
        return Response()

    async def cuda(self, request: Request) -> Response:
        """No region is ever registered."""
        if request.names["action"] == "register":
            self._site.refuse_cuda_memory()
        return json_reply([]) if request.names["action"] == "status" else Response()

    async def metadata(self, request: Request) -> Response:
        return json_reply(descriptions.metadata(self._repository, *_named(request)))

    async def config(self, request: Request) -> Response:
        return json_reply(plain(self._repository.find(*_named(request)).model.config))

    async def statistics(self, request: Request) -> Response:
        return json_reply(descriptions.statistics(self._repository, *_named(request)))

    async def infer(self, request: Request) -> Response:
        served = self._served(request)
        served.require_unary()
        exchange = infer_format.Exchange(await request.read(), request.headers, self._regions)
        reply = exchange.reply(served, await served.infer_once(self._site.note(exchange.request)))
        return await request.compressed(reply) if "accept-encoding" in request.headers else reply

    async def generate(self, request: Request) -> Response:
        served = self._served(request)
        asked = self._site.note(generate_format.read_request(await request.read(), served))
        body = generate_format.write_response(served, asked, await served.infer_once(asked))
        return Response(body, headers=JSON)

    async def generate_stream(self, request: Request) -> Reply:
        """The first response settles the status. Later errors are events."""
        served = self._served(request)
        asked = self._site.note(generate_format.read_request(await request.read(), served))
        async with aclosing(served.infer(asked)) as responses:
            async for response in responses:
                if response.error:
                    if not request.events.begun:
                        raise response.error
                    event = encode_json({"error": wording(response.error)})
                elif response is LONE_FINAL:
                    break
                else:
                    event = generate_format.write_response(served, asked, response)
                await request.events.write(b"data: %b\n\n" % event)
        return request.events

    def _served(self, request: Request) -> ServedModel:
        return self._repository.admit(*_named(request))


def _named(request: Request) -> tuple[str, str]:
    return request.names.get("name", ""), request.names.get("version", "")
