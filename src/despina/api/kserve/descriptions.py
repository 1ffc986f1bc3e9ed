"""What the server says about itself and its models. HTTP and gRPC use the same field names."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import msgspec

from despina.api import request_log
from despina.api.kserve.shared_memory import Regions
from despina.api.settings import ApiSettings
from despina.errors import InvalidRequest, Unsupported
from despina.repository.model import InferRequest
from despina.repository.registry import Repository
from despina.repository.served import ServedModel
from despina.repository.statistics import Duration
from despina.system.spelling import quoted
from despina.version import __version__

_EXTENSIONS = """classification sequence model_repository schedule_policy model_configuration
    binary_tensor_data parameters statistics"""


@dataclass(frozen=True)
class Service:
    """What HTTP and gRPC both serve."""

    repository: Repository
    regions: Regions
    settings: ApiSettings

    def log_prompt(self, request: InferRequest) -> InferRequest:
        if self.settings.log_prompts:
            request_log.log_texts(request.inputs)
        return request

    def refuse_cuda_memory(self) -> None:
        raise Unsupported("CUDA shared memory is not supported. Use system shared memory.")

    def metadata(self) -> dict[str, Any]:
        extensions = _EXTENSIONS.split() + ["system_shared_memory"] * self.regions.allowed
        return {"name": self.settings.name, "version": __version__, "extensions": extensions}

    async def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        if unknown := parameters.keys() - {"config"}:
            raise Unsupported(
                f"Loading takes only the parameter config, not {quoted(min(unknown))}. Put a "
                "model's files in the repository."
            )
        if not isinstance(config := parameters.get("config", ""), str):
            raise InvalidRequest("must be a string of JSON.", param="config")
        await self.repository.load(name, config)

    async def unload(self, name: str, parameters: Mapping[str, Any]) -> None:
        await self.repository.unload(name, bool(parameters.get("unload_dependents")))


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
        {field: value for field, value in asdict(each).items() if value}
        for each in repository.index()
        if each.state == "READY" or not only_ready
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
