"""Prometheus metrics, under Triton's names and vLLM's."""

import asyncio

from aiohttp import web

from despina.api.http_server import Api
from despina.api.metrics import triton, vllm
from despina.api.metrics.exposition import render
from despina.repository.registry import Repository
from despina.system import nvml


def api(repository: Repository) -> Api:
    async def metrics(_: web.Request) -> web.Response:
        readings = await asyncio.to_thread(nvml.read_all)
        page = render([*triton.collect(repository, readings), *vllm.collect(repository.llms)])
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=page.encode(), headers=headers)

    return Api([web.get("/metrics", metrics)])
