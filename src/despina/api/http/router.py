"""From a request's method and path to the route that answers it."""

import re
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from despina.api.http.messages import Reply, Request, Response, problem
from despina.errors import DespinaError

Handler = Callable[[Request], Awaitable[Reply]]
Reporter = Callable[[DespinaError], Response]

_PLACEHOLDER = re.compile(r"\{(\w+)(?::([^}]+))?\}")


class Route(NamedTuple):
    method: str
    path: str  # "{name}" stands for one segment, and "{name:pattern}" for what the pattern takes.
    handler: Handler


class Router:
    def __init__(self) -> None:
        self._routes: list[tuple[re.Pattern[str], Route, Reporter | None]] = []
        self._find = lru_cache(maxsize=256)(self._search)

    def add(self, routes: Iterable[Route], report: Reporter | None = None) -> None:
        """They are tried in order. `report` words the errors that they raise."""
        for route in routes:
            pattern = _PLACEHOLDER.sub(lambda m: f"(?P<{m[1]}>{m[2] or '[^/]+'})", route.path)
            self._routes.append((re.compile(pattern), route, report))

    async def answer(self, request: Request) -> Reply:
        found = self._find("GET" if request.method == "HEAD" else request.method, request.path)
        if isinstance(found, Response):
            return found
        handler, request.names, report = found
        try:
            return await handler(request)
        except DespinaError as error:
            if report is None or request.events.begun:
                raise
            return report(error)

    def _search(
        self, method: str, path: str
    ) -> tuple[Handler, dict[str, str], Reporter | None] | Response:
        allowed = set()
        for pattern, route, report in self._routes:
            if match := pattern.fullmatch(path):
                if route.method == method:
                    names = {name: unquote(text) for name, text in match.groupdict().items()}
                    return route.handler, names, report
                allowed.add(route.method)
        if listed := ", ".join(sorted(allowed)):
            return problem(405, f"This route takes {listed}.", Allow=listed)
        return problem(404, "There is no such route. OpenAI's are under /v1, KServe's under /v2.")
