"""From a config's instance groups to its instances."""

import logging
from dataclasses import dataclass
from functools import cache

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from despina.system.cuda_driver import count_gpus, driver_fault, has_gpu

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    name: str
    args: dict[str, str]  # For `initialize`.


def fill_group_defaults(config: ModelConfig) -> None:
    """Fill in the defaults of the config's instance groups."""
    if not config.instance_group:
        config.instance_group.add()
    for index, group in enumerate(config.instance_group):
        group.name, group.count = group.name or f"{config.name}_{index}", group.count or 1
        if group.kind == ModelInstanceGroup.KIND_AUTO:
            _warn_of_an_unusable_gpu()
            on_gpus = max(group.gpus, default=0) < count_gpus()
            group.kind = ModelInstanceGroup.KIND_GPU if on_gpus else ModelInstanceGroup.KIND_CPU
        if group.kind == ModelInstanceGroup.KIND_GPU and not group.gpus:
            group.gpus.extend(range(count_gpus()))


@cache
def _warn_of_an_unusable_gpu() -> None:
    if has_gpu() and (fault := driver_fault()):
        logger.warning(
            "This machine has a GPU that cannot be used: %s. PYTHON MODELS RUN ON THE CPU.", fault
        )


def placements(config: ModelConfig) -> list[Placement]:
    found = []
    for group in config.instance_group:
        kind = ModelInstanceGroup.Kind.Name(group.kind).removeprefix("KIND_")
        devices = [
            gpu for gpu in (group.gpus if kind == "GPU" else [0]) for _ in range(group.count)
        ]
        for index, device in enumerate(devices):
            name = f"{group.name}_{index}"
            args = {"name": name, "kind": kind, "device_id": str(device)}
            found.append(Placement(name, {f"model_instance_{k}": v for k, v in args.items()}))
    return found
