"""From a config's instance groups to its instances."""

import ctypes
from dataclasses import dataclass
from functools import cache

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup


@dataclass(frozen=True)
class Placement:
    name: str
    args: dict[str, str]  # For `initialize`.


@cache
def count_gpus() -> int:
    """Asks the driver, which takes no GPU memory."""
    try:
        driver, found = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(found)) else found.value


def settle_groups(config: ModelConfig) -> None:
    """Fill in their defaults."""
    if not config.instance_group:
        config.instance_group.add()
    for index, group in enumerate(config.instance_group):
        group.name, group.count = group.name or f"{config.name}_{index}", group.count or 1
        if group.kind == ModelInstanceGroup.KIND_AUTO:
            on_gpus = max(group.gpus, default=0) < count_gpus()
            group.kind = ModelInstanceGroup.KIND_GPU if on_gpus else ModelInstanceGroup.KIND_CPU
        if group.kind == ModelInstanceGroup.KIND_GPU and not group.gpus:
            group.gpus.extend(range(count_gpus()))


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
