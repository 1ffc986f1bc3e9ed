"""From a request's method and path to the route that answers it."""

import re
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from despina.api.http.messages import Reply, Request, Response, plain_refusal, problem
from despina.api.policy import Policy
from despina.errors import DespinaError

Handler = Callable[[Request], Awaitable[Reply]]
Reporter = Callable[[DespinaError], Response]

_PLACEHOLDER = re.compile(r"\{(\w+)(?::([^}]+))?\}")


class Route(NamedTuple):
    method: str
    path: str  # "{name}" stands for one segment, and "{name:pattern}" for what the pattern takes.
    handler: Handler
    needs_key: bool = True
    other_key: str = ""


class Match(NamedTuple):
    route: Route
    names: dict[str, str]
    report: Reporter


class Router:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._routes: list[tuple[re.Pattern[str], Route, Reporter]] = []
        self._find = lru_cache(maxsize=256)(self._search)

    def add(self, routes: Iterable[Route], report: Reporter = plain_refusal) -> None:
        """They are tried in order. `report` words the errors that they raise."""
        for route in routes:
            pattern = _PLACEHOLDER.sub(lambda m: f"(?P<{m[1]}>{m[2] or '[^/]+'})", route.path)
            self._routes.append((re.compile(pattern), route, report))

    def check_key(self, request: Request) -> None:
        """Before its body is read."""
        if self.policy.api_key and (route := self._match(request).route).needs_key:
            self.policy.check_key(request.headers.get("authorization", ""), route.other_key)

    async def answer(self, request: Request) -> Reply:
        route, request.names, report = self._match(request)
        try:
            if request.refusal:
                raise request.refusal
            return await route.handler(request)
        except DespinaError as error:
            if request.events.begun:
                raise
            return report(error)

    def _match(self, request: Request) -> Match:
        return self._find("GET" if request.method == "HEAD" else request.method, request.path)

    def _search(self, method: str, path: str) -> Match:
        allowed = set()
        for pattern, route, report in self._routes:
            if match := pattern.fullmatch(path):
                if route.method == method:
                    names = {name: unquote(text) for name, text in match.groupdict().items()}
                    return Match(route, names, report)
                allowed.add(route.method)

        async def refuse(_: Request) -> Response:
            if listed := ", ".join(sorted(allowed)):
                return problem(405, f"This route takes {listed}.", Allow=listed)
            return problem(
                404, "There is no such route. OpenAI's are under /v1, KServe's under /v2."
            )

        return Match(Route(method, path, refuse), {}, plain_refusal)
