"""What the server says about itself and its models. HTTP and gRPC use the same field names."""

from typing import Any

import msgspec
from grpc import StatusCode

from despina.errors import DespinaError, InvalidRequest, NotFound, Unavailable, Unsupported
from despina.repository.registry import Repository
from despina.repository.served import ServedModel
from despina.repository.statistics import Duration
from despina.version import __version__

SERVER = {
    "name": "triton",  # What clients look for.
    "version": __version__,
    "extensions": ["model_configuration", "binary_tensor_data", "parameters", "statistics"],
}

_STATUSES: dict[type[DespinaError], tuple[int, StatusCode]] = {
    InvalidRequest: (400, StatusCode.INVALID_ARGUMENT),
    NotFound: (404, StatusCode.NOT_FOUND),
    Unsupported: (501, StatusCode.UNIMPLEMENTED),
    Unavailable: (503, StatusCode.UNAVAILABLE),
}


def status_of(error: DespinaError) -> tuple[int, StatusCode]:
    return _STATUSES.get(type(error), (500, StatusCode.INTERNAL))


def model_ready(repository: Repository, name: str, version: str) -> bool:
    try:
        return repository.find(name, version).model.ready
    except NotFound:
        return False


def metadata(repository: Repository, name: str, version: str) -> dict[str, Any]:
    served = repository.find(name, version)
    config, signature = served.model.config, served.signature
    return {
        "name": served.name,
        "versions": [each.version for each in _chosen(repository, name, version)],
        "platform": config.platform or config.backend,
        "inputs": msgspec.to_builtins(list(signature.inputs.values())),
        "outputs": msgspec.to_builtins(list(signature.outputs.values())),
    }


def index(repository: Repository, only_ready: bool) -> list[dict[str, str]]:
    return [
        {"name": each.name, "version": each.version}
        | {"state": "READY" if each.model.ready else "UNAVAILABLE"}
        for each in repository
        if each.model.ready or not only_ready
    ]


def statistics(repository: Repository, name: str, version: str) -> dict[str, Any]:
    """No name means every model."""
    chosen = _chosen(repository, name, version) if name else repository
    return {"model_stats": msgspec.to_builtins(list(map(_statistics, chosen)))}


def _chosen(repository: Repository, name: str, version: str) -> list[ServedModel]:
    return [repository.find(name, version)] if version else repository.versions(name)


def _statistics(served: ServedModel) -> dict[str, Any]:
    counted = served.statistics
    return {
        "name": served.name,
        "version": served.version,
        "last_inference": counted.last_inference_ms,
        "inference_count": counted.rows,
        "execution_count": counted.execution_count,
        "inference_stats": {
            "success": counted.success,
            "fail": counted.fail,
            "queue": counted.queue,
            **msgspec.structs.asdict(counted.compute),
            "cache_hit": Duration(),
            "cache_miss": Duration(),
        },
        "batch_stats": [
            {"batch_size": rows, **msgspec.structs.asdict(durations)}
            for rows, durations in sorted(counted.executions.items())
        ],
        "response_stats": {},
        "memory_usage": [],
    }
