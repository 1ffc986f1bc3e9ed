"""From a user's settings and the machine's memory to the engine's limits."""

import bisect
import os
from dataclasses import dataclass, field
from pathlib import Path

import torch

from despina.engine.cache.groups import CacheGroups
from despina.errors import StartupError
from despina.models.sizes import GIB, in_gib, state_bytes, weight_bytes
from despina.models.specs import ModelSpec
from despina.protocol.settings import EngineSettings

_CONTEXT_BYTES = GIB  # What a process takes of a GPU beside its tensors.
_STATES_SHARE = 0.3  # Of the memory beside the weights, unless --max-batch-size is given.
_SPARE_BYTES = 2 * GIB  # The most that gpu_memory_utilization keeps back for graphs and adapters.
_LARGEST_WHOLE_IMAGE = 1280  # Tokens.
_CPU_CACHE_BYTES = GIB
_CPU_CACHE_TOKENS = 4096  # At least, if half of the free memory holds them.


@dataclass
class Limits:
    max_seq_len: int
    max_batch_size: int
    max_num_tokens: int
    warnings: list[str] = field(default_factory=list)


def choose_limits(spec: ModelSpec, settings: EngineSettings, device: torch.device) -> Limits:
    trained = spec.max_position_embeddings
    # Some configs give only the length before RoPE was stretched.
    scaled = [x for x in spec.ropes if x.rope_type in ("yarn", "linear")]
    allowed = max([trained, *(int(x.original_max_position_embeddings * x.factor) for x in scaled)])
    if settings.max_seq_len and settings.max_seq_len > allowed:
        raise StartupError(
            f"--max-seq-len is {settings.max_seq_len}, but this model takes at most {allowed} "
            "tokens (max_position_embeddings). Lower it."
        )
    batch, tokens = 64, 512
    if device.type == "cuda":
        large = torch.cuda.get_device_properties(device).total_memory > 30 * GIB
        batch, tokens = (512, 8192) if large else (128, 2048)
    if spec.has_bidirectional_images:  # An image is read in one step.
        tokens = max(tokens, _LARGEST_WHOLE_IMAGE)
    if state := state_bytes(spec, settings):  # Each slot has room for one, used or not.
        state *= 1 + spec.max_drafts * (device.type == "cpu")
        spare = free_memory(device, settings) - weight_bytes(spec, settings)
        batch = min(batch, max(int(spare * _STATES_SHARE) // state, 1))
    batch = settings.max_batch_size or batch
    tokens = settings.max_num_tokens or max(tokens, batch)
    length = settings.max_seq_len or min(
        trained, (spec.pooling and spec.pooling.max_seq_len) or trained
    )
    length += spec.speech.info.num_tokens if spec.speech else 0  # A window of sound comes first.
    tokens = max(tokens, length) if spec.encoder else tokens  # It reads an input in one step.
    limits = Limits(length, min(batch, tokens), tokens)
    if settings.max_batch_size and batch > tokens:
        limits.warnings.append(
            f"--max-batch-size is lowered to {tokens}, since each running sequence takes one of "
            "a step's --max-num-tokens."
        )
    if settings.gpu_memory_utilization and device.type == "cpu":
        limits.warnings.append("--gpu-memory-utilization is ignored on the CPU.")
    return limits


def check_weights_fit(
    spec: ModelSpec, settings: EngineSettings, dtype: torch.dtype, device: torch.device
) -> None:
    needed, free = weight_bytes(spec, settings, dtype.itemsize), free_memory(device, settings)
    if needed > free:
        raise StartupError(
            f"The model does not fit: its weights take {in_gib(needed)}, and {device} has "
            f"{in_gib(free)} free{_within_share(settings, device)}. Stop other programs there, use "
            "--quantization or --tp-size, or serve a smaller model."
        )


def size_cache(
    settings: EngineSettings,
    limits: Limits,
    device: torch.device,
    groups: CacheGroups,
    block_bytes: int,
    free: int,
) -> int:
    """The number of KV blocks. Lowers `limits.max_seq_len` to what they hold, unless it was set.

    A setting in tokens stands for the memory in which every layer keeps that many.
    """

    def holding(num_tokens: int) -> int:
        return groups.blocks_for(num_tokens) * len(groups.windows) + groups.snapshot_blocks

    wanted, option = settings.max_seq_len or groups.block_size, "--max-seq-len"
    blocks = groups.least_pool(wanted)
    if settings.kv_cache_tokens:
        wanted, option = settings.kv_cache_tokens, "--kv-cache-tokens"
        blocks = holding(wanted)
    elif size := settings.kv_cache_memory_bytes:
        blocks, option = max(size // block_bytes, holding(1)), "--kv-cache-memory-bytes"
        wanted = blocks * groups.block_size // max(len(groups.windows), 1)
    if blocks * block_bytes > free:
        raise StartupError(
            f"The KV cache does not fit: {wanted} tokens take {in_gib(blocks * block_bytes)}, and "
            f"{device} has {in_gib(max(free, 0))} free beside the model"
            f"{_within_share(settings, device)}. Lower {option}, --max-batch-size or "
            "--max-num-tokens, or serve a smaller model."
        )
    if not _is_sized(settings):
        room = int(free * settings.gpu_memory_fraction)
        if settings.gpu_memory_utilization:
            room = free - min(free // 10, _SPARE_BYTES)
        most_on_cpu, option = free // 2 // settings.cpu_sharers, "--kv-cache-tokens"
        if device.type == "cpu":
            room = min(max(_CPU_CACHE_BYTES, holding(_CPU_CACHE_TOKENS) * block_bytes), most_on_cpu)
        useful = limits.max_batch_size * groups.least_pool(limits.max_seq_len)
        if ceiling := settings.max_kv_cache_tokens:
            useful, option = holding(ceiling), "max_tokens_in_paged_kv_cache"
            room = room if device.type == "cuda" else most_on_cpu
        blocks = max(blocks, min(room // block_bytes, useful))
    held = bisect.bisect_right(range(1, limits.max_seq_len + 1), blocks, key=groups.least_pool)
    if held < limits.max_seq_len:
        if settings.max_seq_len:
            raise StartupError(
                f"--max-seq-len is {limits.max_seq_len}, but the KV cache holds {held} tokens. "
                f"Lower it, or raise {option}."
            )
        limits.warnings.append(
            f"Sequences are limited to the {held} tokens that the KV cache holds, though the model "
            f"takes {limits.max_seq_len}. {option} sets its size."
        )
        limits.max_seq_len = held
    return blocks


def host_cache_bytes(settings: EngineSettings, limits: Limits) -> int:
    """For one rank."""
    wanted = int((settings.kv_offloading_size or 0) * GIB) or settings.host_cache_bytes or 0
    if wanted and not settings.reuse_prefixes:
        limits.warnings.append("KV offloading is off, since prefix reuse is.")
        return 0
    if wanted and wanted > (most := free_memory(torch.device("cpu"), settings) * 3 // 4):
        limits.warnings.append(f"KV offloading gets only {in_gib(most)}: more is not free.")
        wanted = most
    return wanted // settings.num_ranks


def free_memory(device: torch.device, settings: EngineSettings) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        shares = [] if settings.gpu_bytes is None else [settings.gpu_bytes]
        if utilization := _utilization(settings):
            shares.append(int(total * utilization))
        taken = _CONTEXT_BYTES + torch.cuda.memory_reserved(device)
        return min([free, *(share - taken for share in shares)])
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (meminfo := Path("/proc/meminfo")).exists():
        words = meminfo.read_text().split()
        free = int(words[words.index("MemAvailable:") + 1]) * 1024
    if (container := Path("/sys/fs/cgroup/memory.max")).exists():
        limit = container.read_text().strip()
        free = min(free, int(limit)) if limit.isdigit() else free
    return free


def _is_sized(settings: EngineSettings) -> bool:
    return bool(settings.kv_cache_tokens or settings.kv_cache_memory_bytes)


def _utilization(settings: EngineSettings) -> float | None:
    """As in vLLM, a cache of a given size overrides it."""
    return None if _is_sized(settings) else settings.gpu_memory_utilization


def _within_share(settings: EngineSettings, device: torch.device) -> str:
    share = _utilization(settings) if device.type == "cuda" else None
    return f", within --gpu-memory-utilization {share}" if share else ""
