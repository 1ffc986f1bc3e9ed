"""The page is one reply, with its style and scripts inside it."""

import base64
import hashlib
import time
from dataclasses import asdict
from importlib.resources import files
from typing import Any

import msgspec
from aiohttp import web

from despina.api.bodies import json_reply
from despina.api.errors import error_headers
from despina.api.http_server import Api
from despina.errors import DespinaError
from despina.protocol.generation import TokenGenerator
from despina.repository.ensemble.model import Ensemble
from despina.repository.registry import Listing, Repository
from despina.version import __version__


def apis(repository: Repository) -> list[Api]:
    html, headers = _page()

    async def show(_: web.Request) -> web.Response:
        return web.Response(body=html, headers=headers)

    def ask_for_key(error: DespinaError) -> web.Response:
        """The page holds no data, so it comes without the key too, as a 401."""
        return web.Response(body=html, status=401, headers=headers | error_headers(error))

    async def report(_: web.Request) -> web.Response:
        return json_reply(_status(repository), 200, **{"Cache-Control": "no-store"})

    return [Api([web.get("/", show)], ask_for_key), Api([web.get("/despina/status", report)])]


def _page() -> tuple[bytes, dict[str, str]]:
    def read(*names: str) -> str:
        return "".join(files(__package__).joinpath(name).read_text("utf-8") for name in names)

    html, allowed = read("page.html"), "default-src 'none'; connect-src 'self'; img-src data:"
    for tag, text in ("style", read("page.css")), ("script", read("drawings.js", "page.js")):
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        allowed += f"; {tag}-src 'sha256-{digest}'"
    policy = f"{allowed}; frame-ancestors 'none'; form-action 'none'"
    headers = {"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": policy}
    return html.encode(), headers


def _status(repository: Repository) -> dict[str, Any]:
    named = {llm.tokens: name for name, llm in repository.llms.items()}
    engines = {each.model.engine: each.name for each in repository if each.model.engine} | named
    return {
        "version": __version__,
        "ready": repository.ready,
        "time_s": time.monotonic(),
        "models": [_model(repository, each) for each in repository.index()],
        "engines": [_engine(name, engine) for engine, name in engines.items()],
        "llms": [
            {"name": each, "chats": bool(llm.tokenizer.chat_template)}
            for name, llm in repository.llms.items()
            for each in (name, *llm.adapters)
        ],
    }


def _model(repository: Repository, listing: Listing) -> dict[str, Any]:
    if listing.name not in repository.models:
        return asdict(listing)
    served = repository.find(listing.name, listing.version)
    model, counted = served.model, served.statistics
    steps = model.steps if isinstance(model, Ensemble) else []
    return asdict(listing) | {
        "kind": model.config.backend or model.config.platform,
        "succeeded": counted.success.count,
        "failed": counted.fail.count,
        "total_s": counted.success.ns / 1e9,
        "running": len(served.in_flight),
        "pending": served.pending_requests,
        "steps": [
            {
                "model": step.model,
                "streams": step.streams,
                "ready": repository.is_ready(step.model, step.version),
                "after": [
                    [steps.index(each), sorted({*each.outputs.values()} & {*step.inputs.values()})]
                    for each in step.after
                ],
            }
            for step in steps
        ],
    }


def _engine(name: str, engine: TokenGenerator) -> dict[str, Any]:
    info, latencies = engine.info, engine.latencies
    return {
        "name": name,
        "summary": f"{info.architecture}, {info.quantization or info.dtype}, on {info.device}",
        "num_blocks": info.num_blocks,
        "first_token": [sum(latencies.first_token.counts), latencies.first_token.total_s],
        "between_tokens": [sum(latencies.between_tokens.counts), latencies.between_tokens.total_s],
        "workers": [each._asdict() | msgspec.structs.asdict(each.stats) for each in engine.workers],
    }
