"""Prometheus metrics, under Triton's names and vLLM's."""

import asyncio
from collections.abc import Iterator

from aiohttp import web
from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from despina.api.http_server import Api
from despina.api.metrics import triton, vllm
from despina.repository.registry import Repository
from despina.system import nvml


def api(repository: Repository) -> Api:
    async def metrics(_: web.Request) -> web.Response:
        collector = _Collector(repository, await asyncio.to_thread(nvml.read_all))
        body = generate_latest(collector).replace(b" untyped\n", b" counter\n")
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=body, headers=headers)

    return Api([web.get("/metrics", metrics)])


class _Collector(Collector):
    def __init__(self, repository: Repository, readings: dict[str, dict[str, float]]) -> None:
        self._repository, self._readings = repository, readings

    def collect(self) -> Iterator[Metric]:
        yield from triton.collect(self._repository, self._readings)
        yield from vllm.collect(self._repository.llms)
