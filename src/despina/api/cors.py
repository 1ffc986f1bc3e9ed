"""Letting pages from other origins call the server."""

from collections.abc import Collection

from aiohttp import web


def is_preflight(request: web.Request, allowed: Collection[str]) -> bool:
    asks = request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
    return asks and _is_allowed(request, allowed)


def preflight_reply(request: web.Request) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": _ascii(request, "Access-Control-Request-Headers"),
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)


def add_headers(
    request: web.Request, response: web.StreamResponse, allowed: Collection[str]
) -> None:
    if allowed:
        response.headers.add("Vary", "Origin")
    if _is_allowed(request, allowed):
        response.headers["Access-Control-Allow-Origin"] = _ascii(request, "Origin")
        response.headers["Access-Control-Expose-Headers"] = "*"


def _is_allowed(request: web.Request, allowed: Collection[str]) -> bool:
    origin = request.headers.get("Origin")
    return origin is not None and ("*" in allowed or origin.lower() in allowed)


def _ascii(request: web.Request, header: str) -> str:
    return request.headers.get(header, "").encode("ascii", "ignore").decode()
