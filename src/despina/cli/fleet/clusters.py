"""What the commands do with a cluster file: serve it, show its plan, or write its batch script."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from despina.api.ports import Endpoint, Endpoints
from despina.cli.banner import say
from despina.cluster.config.file import ClusterFile, read_cluster_file
from despina.cluster.config.plan import Plan, WorkerPlan
from despina.cluster.launch.placement import gpu_of
from despina.cluster.launch.slurm import batch_script
from despina.errors import StartupError
from despina.models.sizes import in_gib, token_bytes, weight_bytes
from despina.models.specs import ModelSpec
from despina.models.weights.checkpoint import config_of
from despina.protocol import peers
from despina.system import cuda_driver
from despina.system.diagnostics import Diagnostic, raise_faults


def load(path: Path, overrides: Mapping[str, Any], *, proxy_only: bool = False) -> ClusterFile:
    file = read_cluster_file(path, overrides, proxy_only=proxy_only)
    report(str(path), file.diagnostics)
    if file.secret:
        os.environ[peers.SECRET_VARIABLE] = file.secret
    return file


def report(subject: str, diagnostics: list[Diagnostic]) -> None:
    raise_faults(subject, diagnostics)
    for diagnostic in diagnostics:
        if not diagnostic.quiet:
            say(f"Warning: {diagnostic}", "yellow")


def clear_of_urls(plan: Plan, endpoints: Iterable[Endpoint], movable: Iterable[bool]) -> Endpoints:
    """A service that has only its default port gives it up to a worker."""
    listed = list(endpoints)
    taken = {each.url.port for each in plan.workers if each.url and _is_here(each.url.host)}
    for index, (endpoint, may_move) in enumerate(zip(listed, movable, strict=True)):
        if may_move and endpoint.port in taken:
            used = taken | {each.port for each in listed}
            port = next(each for each in range(endpoint.port, 2**16) if each not in used)
            listed[index] = replace(endpoint, port=port, moved_from=endpoint.port)
    return Endpoints(*listed)


def check(path: Path) -> tuple[list[str], list[Diagnostic]]:
    """The plan, if it has no faults; and what was found."""
    file, configs = read_cluster_file(path, {}), []
    if any(each.fatal for each in file.diagnostics):
        return [], file.diagnostics
    for worker in file.plan.workers:
        try:
            configs.append(config_of(worker.model or "", worker.settings))
        except StartupError as error:
            file.diagnostics.append(Diagnostic(path, None, f"{worker.roles[0]}_servers: {error}"))
    if any(each.fatal for each in file.diagnostics):
        return [], file.diagnostics
    rows: list[tuple[str, ...]] = [
        ("Worker", "Ranks", "Host", "GPUs", "Weights a rank", "KV a rank for 1,000 tokens")
    ]
    rows += map(_row, file.plan.workers, file.plan.first_ranks, configs)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [*table, "", *_summary(file)], file.diagnostics


def slurm_script(path: Path, device: str, gpus_per_node: int | None) -> str:
    file = load(path, {} if device == "auto" else {"device": device})
    command = [sys.executable, "-P", "-m", "despina", "serve", str(path.absolute())]
    command += ["--host", "0.0.0.0"] * (file.hostname is None)
    command += ["--device", device] * (device != "auto")
    gpus = any(each.settings.device != "cpu" for each in file.plan.workers)
    return batch_script(file.plan, command, gpus_per_node or file.gpus_per_node, gpus=gpus)


def _row(worker: WorkerPlan, first: int, config: ModelSpec) -> tuple[str, ...]:
    settings, ranks = worker.settings, range(first, first + worker.settings.num_ranks)
    gpus = [gpu_of(worker, rank - first, rank) for rank in ranks]
    kv_bytes = 1000 * token_bytes(config, settings, 4 if gpus[0] is None else 2)
    return (
        worker.name + " and generation" * (len(worker.roles) > 1),
        f"{first}-{ranks[-1]}" if len(ranks) > 1 else str(first),
        str(worker.url or "here"),
        "none" if gpus[0] is None else ",".join(map(str, gpus)),
        in_gib(weight_bytes(config, settings)),
        f"{kv_bytes / 2**20:,.1f} MiB",
    )


def _summary(file: ClusterFile) -> Iterator[str]:
    ranks, gpus = file.plan.num_ranks, cuda_driver.count_gpus()
    count = -(-ranks // file.gpus_per_node)
    nodes = f"{count} node{'s' * (count > 1)} of {file.gpus_per_node} GPUs"
    yield f"{ranks} ranks, for {nodes}. With fewer GPUs, ranks share them."
    sizes = ", ".join(in_gib(cuda_driver.free_bytes(gpu)) for gpu in range(gpus))
    yield f"This machine's GPUs have {sizes} free." if gpus else "Here they would run on the CPU."


def _is_here(host: str) -> bool:
    with suppress(OSError, UnicodeError), peers.listen(host):
        return True
    return False
