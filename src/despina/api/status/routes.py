"""The page is one reply, with its style and scripts inside it."""

import base64
import hashlib
from importlib.resources import files

from aiohttp import web

from despina.api.bodies import json_reply
from despina.api.errors import error_headers
from despina.api.http_server import Api
from despina.api.ports import Ports
from despina.api.settings import ApiSettings
from despina.api.status.report import report
from despina.errors import DespinaError
from despina.repository.registry import Repository


def apis(repository: Repository, ports: Ports, settings: ApiSettings) -> list[Api]:
    html, headers = _page()
    access = {
        "grpc_port": ports.grpc and ports.grpc.number,
        "grpc_tls": bool(settings.grpc_tls),
        "needs_key": bool(settings.api_key),
    }

    async def show(_: web.Request) -> web.Response:
        return web.Response(body=html, headers=headers)

    def ask_for_key(error: DespinaError) -> web.Response:
        """The page holds no data, so it comes without the key too, as a 401."""
        return web.Response(body=html, status=401, headers=headers | error_headers(error))

    async def tell(_: web.Request) -> web.Response:
        return json_reply(report(repository) | access, 200, **{"Cache-Control": "no-store"})

    return [Api([web.get("/", show)], ask_for_key), Api([web.get("/despina/status", tell)])]


def _page() -> tuple[bytes, dict[str, str]]:
    def read(*names: str) -> str:
        return "".join(files(__package__).joinpath(name).read_text("utf-8") for name in names)

    html, allowed = read("page.html"), "default-src 'none'; connect-src 'self'; img-src data:"
    for tag, text in (
        ("style", read("page.css")),
        ("script", read("drawings.js", "prompt.js", "page.js")),
    ):
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        allowed += f"; {tag}-src 'sha256-{digest}'"
    policy = f"{allowed}; frame-ancestors 'none'; form-action 'none'"
    headers = {"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": policy}
    return html.encode(), headers
