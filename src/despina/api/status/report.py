"""The figures that the status page shows."""

import math
import time
from dataclasses import asdict
from typing import Any
from urllib.parse import quote

import msgspec

from despina.protocol.generation import TokenGenerator
from despina.repository.ensemble.model import Ensemble
from despina.repository.llm.models import BuiltInTokenModel, TextModel
from despina.repository.registry import Listing, Repository
from despina.repository.served import ServedModel
from despina.version import __version__

_EXAMPLE_VALUES = {"BOOL": False, "BYTES": "Hello!"}  # For numbers, 1.
_MOST_EXAMPLE_VALUES = 16


def report(repository: Repository) -> dict[str, Any]:
    named = {llm.tokens: name for name, llm in repository.llms.items()}
    engines = {each.model.engine: each.name for each in repository if each.model.engine} | named
    lone = [name for name in repository.llms if name not in repository.models]
    return {
        "version": __version__,
        "ready": repository.ready,
        "draining": repository.draining.is_set(),
        "time_s": time.monotonic(),
        "models": [_llm(repository, name) for name in lone]
        + [_model(repository, each) for each in repository.index()],
        "requests": _client_requests(repository),
        "engines": [_engine(name, engine) for engine, name in engines.items()],
        "llms": [
            {"name": each, "chats": bool(llm.tokenizer.chat_template)}
            for name, llm in repository.llms.items()
            for each in (name, *llm.adapters)
            if not llm.tokens.info.pooling
        ],
        "example": _example(repository),
    }


def _llm(repository: Repository, name: str) -> dict[str, Any]:
    """A checkpoint, under the name that it has on the OpenAI routes."""
    engine = repository.llms[name].tokens
    return {
        "name": name,
        "kind": "LLM",
        "state": "READY" if engine.ready else "UNAVAILABLE",
        "reason": "" if engine.ready else "its engine is restarting",
        "running": engine.stats.running,
        "waiting": engine.stats.waiting,
        "succeeded": repository.completions.succeeded[name],
        "failed": repository.completions.failed[name],
        "restarts": sum(each.restarts for each in engine.workers),
    }


def _model(repository: Repository, listing: Listing) -> dict[str, Any]:
    if listing.name not in repository.models:
        return asdict(listing)
    served = repository.find(listing.name, listing.version)
    model, counted, waiting = served.model, served.statistics, served.pending_requests
    row = asdict(listing) | {
        "succeeded": counted.success.count + repository.completions.succeeded[listing.name],
        "failed": counted.fail.count
        - counted.failures["CANCELED"]
        + repository.completions.failed[listing.name],
    }
    if isinstance(model, BuiltInTokenModel | TextModel) and listing.name not in repository.llms:
        return row | {"kind": "Triton alias"}  # Its queue and restarts are the checkpoint's.
    running = len(served.in_flight) - waiting
    if model.engine:
        running, waiting = model.engine.stats.running, model.engine.stats.waiting
    steps = model.steps if isinstance(model, Ensemble) else []
    return row | {
        "kind": model.config.backend or model.config.platform,
        "running": running,
        "waiting": waiting,
        "restarts": model.restarts,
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


def _client_requests(repository: Repository) -> dict[str, float]:
    """KServe's. A request whose step or call is in a queue counts as waiting."""
    in_flight = [request for each in repository for request in each.in_flight.values()]
    num_open = sum(not request.nested for request in in_flight)
    waiting = min(sum(not request.started_ns for request in in_flight), num_open)
    done = [each.statistics.client_success for each in repository]
    return {
        "running": num_open - waiting,
        "waiting": waiting,
        "succeeded": sum(each.count for each in done),
        "total_s": sum(each.ns for each in done) / 1e9,
    }


def _engine(name: str, engine: TokenGenerator) -> dict[str, Any]:
    info, latencies = engine.info, engine.latencies
    return {
        "name": name,
        "summary": f"{info.architecture}, {info.quantization or info.dtype}, on {info.device}",
        "warnings": info.warnings,
        "num_blocks": info.num_blocks,
        "first_token": [sum(latencies.first_token.counts), latencies.first_token.total],
        "between_tokens": [sum(latencies.between_tokens.counts), latencies.between_tokens.total],
        "workers": [each._asdict() | msgspec.structs.asdict(each.stats) for each in engine.workers],
    }


def _example(repository: Repository) -> dict[str, Any]:
    """A KServe request to try, for an ensemble if there is one."""
    for served in sorted(repository, key=lambda each: not isinstance(each.model, Ensemble)):
        if body := _example_inputs(served):
            route = "generate_stream" if served.model.needs_stream else "generate"
            return {"route": f"v2/models/{quote(served.name)}/{route}", "body": body}
    return {"route": "v2/repository/index", "body": {}}


def _example_inputs(served: ServedModel) -> dict[str, Any] | None:
    body = {}
    for spec in map(served.signature.inputs.__getitem__, served.signature.required):
        count, value = abs(math.prod(spec.shape)), _EXAMPLE_VALUES.get(spec.datatype, 1)
        if count > _MOST_EXAMPLE_VALUES or spec.datatype == "BF16":
            return None
        body[spec.name] = value if count == 1 else [value] * count
    return body
