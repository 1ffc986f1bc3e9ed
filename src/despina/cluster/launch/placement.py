"""Dividing a machine's GPUs, their memory and its cores among ranks, before any starts."""

import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from despina.cluster.config.plan import Plan, WorkerPlan
from despina.cluster.launch.tasks import Task
from despina.models.sizes import weight_bytes
from despina.models.specs import ModelSpec
from despina.protocol.settings import EngineSettings, check_settings
from despina.system import cuda_driver

TRANSPORT_VARIABLE = "DESPINA_KV_TRANSPORT"


class LocalRank(NamedTuple):
    """A rank on this machine."""

    gpu: int | None
    weight_bytes: int


def local_ranks_of(plan: Plan, configs: Sequence[ModelSpec]) -> list[LocalRank]:
    """All of the plan's ranks, for when they all run on this machine."""
    return [
        LocalRank(gpu_of(worker, rank, first + rank), weight_bytes(config, worker.settings))
        for worker, config, first in zip(plan.workers, configs, plan.first_ranks, strict=False)
        for rank in range(worker.settings.num_ranks)
    ]


def gpu_of(worker: WorkerPlan, rank: int, local_rank: int) -> int | None:
    device, count = worker.settings.device, cuda_driver.count_gpus()
    if device == "cpu" or not count:
        return None
    if index := device.partition(":")[2]:
        return int(index)
    return worker.gpus[rank] if worker.gpus else local_rank % count


def with_placement(
    settings: EngineSettings, own: LocalRank, all_here: Sequence[LocalRank]
) -> EngineSettings:
    """Ranks that share a GPU each get room for their weights, and an equal part of the rest."""
    sharers = [each for each in all_here if each.gpu == own.gpu]
    gpu_bytes = None
    if own.gpu is not None and own.gpu < cuda_driver.count_gpus() and len(sharers) > 1:
        spare = cuda_driver.free_bytes(own.gpu) - sum(each.weight_bytes for each in sharers)
        gpu_bytes = own.weight_bytes + spare // len(sharers)
    transport = os.environ.get(TRANSPORT_VARIABLE, "").strip().lower() or "auto"
    check_settings({"kv_transport": transport}, {"kv_transport": TRANSPORT_VARIABLE})
    place = {"gpu": own.gpu or 0, "gpu_bytes": gpu_bytes, "cpu_sharers": len(sharers)}
    return replace(settings, kv_transport=transport, **place)


def with_task_placement(settings: EngineSettings, config: ModelSpec, task: Task) -> EngineSettings:
    """Assumes that the machine's other tasks need as much memory as this one."""
    worker = WorkerPlan(name="", model=None, settings=settings)
    size = weight_bytes(config, settings)
    here = [LocalRank(gpu_of(worker, 0, rank), size) for rank in range(task.local_size)]
    own = here[task.local_rank % len(here)]
    if own.gpu is None and len(os.sched_getaffinity(0)) < (os.cpu_count() or 1):
        here = [own]  # The launcher has divided the cores.
    if own.gpu is not None and task.has_own_gpu and cuda_driver.count_gpus() < task.local_size:
        here = [own]  # Each task sees only its own GPUs, numbered from 0.
        if settings.num_ranks > 1:
            logging.getLogger(__name__).warning(
                "Slurm hides the other ranks' GPUs from this one, so NCCL may fail or be slow. Ask "
                "for --gpus-per-node in place of --gpus-per-task, or give srun --gpu-bind=none."
            )
    return with_placement(settings, own, here)
