"""From a checkpoint's folder to an engine that is ready to step."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from despina.engine import devices, sizing
from despina.engine.cache.groups import CacheGroups
from despina.engine.cache.handoff.memory import CacheMemory, GpuMemory, HostMemory
from despina.engine.cache.handoff.site import Site
from despina.engine.cache.layout import CacheLayout
from despina.engine.calibration import UNPACED, calibrate, warm_up
from despina.engine.control.memory import Memory, SleepableMemory
from despina.engine.control.ranks import RankControl
from despina.engine.engine import Engine, Launcher
from despina.engine.execute.graphs import Eager, Graphs, Recordings
from despina.engine.execute.runner import Runner
from despina.engine.loading import ModelLoading
from despina.engine.schedule.scheduler import Scheduler
from despina.engine.speculation import SpeculationSetup
from despina.errors import StartupError
from despina.kernels.interface import Backend
from despina.kernels.quantised import FP8
from despina.models.config import read_config
from despina.models.decoder import Decoder
from despina.models.group import Group
from despina.models.lora.weights import column_bytes
from despina.models.sharding import check_divisible, expert_groups, split_heads
from despina.models.sizes import (
    encoder_info,
    media_bytes,
    quantization_of,
    state_bytes,
    token_bytes,
    weight_bytes,
)
from despina.models.weights.checkpoint import weights_digest
from despina.protocol.attachments import MAX_LORA_RANK
from despina.protocol.generation import EngineInfo, max_samples
from despina.protocol.messages import Progress
from despina.protocol.settings import EngineSettings

_LONE_STAGE = Group()


class Startup:
    """Every rank makes a runner, and then rank 0 makes the engine. Each raises `StartupError`.

    Step it on this thread, whose OpenMP team and stream it has.
    """

    def __init__(
        self,
        checkpoint: Path,
        settings: EngineSettings,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> None:
        self._checkpoint, self._settings, self.on_progress = checkpoint, settings, on_progress
        needs_family = settings.num_ranks > 1 or settings.quantization or settings.lora_modules
        self.spec = read_config(
            checkpoint, settings.hf_overrides, settings.runner, own_code=not needs_family
        )
        self.spec = self.spec if settings.max_images else replace(self.spec, vision=None)
        check_divisible(self.spec, settings)
        expert_groups(self.spec, settings)  # So that a wrong size is refused at once.
        self._warnings = [*self.spec.warnings]
        self._speculation = SpeculationSetup(
            checkpoint, self.spec, settings, self._warnings, on_progress
        )
        self.spec = replace(self.spec, max_drafts=self._speculation.max_drafts)
        self.device = devices.take_device(settings, self._warnings)
        if settings.deterministic:
            devices.check_deterministic(self.spec, settings, self.device)
        self._dtype = devices.choose_dtype(self.spec, settings, self.device)
        self._limits = sizing.choose_limits(self.spec, settings, self.device)
        self._graph_sizes: list[int] = []
        self._unpacks = False
        self._max_lora_rank = self._num_host_blocks = 0
        can_unmap = settings.enable_sleep_mode and self.device.type == "cuda"
        self._allocator = SleepableMemory(self.device.index) if can_unmap else Memory()
        sizing.check_weights_fit(self.spec, settings, self._dtype, self.device)

    def runner(self, group: Group, stages: Group = _LONE_STAGE) -> Runner:
        self._group, self._stages, limits = group, stages, self._limits
        group.sums_in_order = self._settings.deterministic
        limits.max_batch_size = self._least(limits.max_batch_size)  # The cards may differ.
        limits.max_num_tokens = self._least(limits.max_num_tokens)
        self.spec = replace(self.spec, max_drafts=self._least(self.spec.max_drafts))
        try:
            runner = self._on_gpu() if self.device.type == "cuda" else self._on_cpu()
        except torch.OutOfMemoryError:
            raise StartupError(
                "The model does not fit: the GPU ran out of memory. Stop other programs there, "
                "lower --max-num-tokens, --max-batch-size or --kv-cache-tokens, raise --tp-size, "
                "or serve a smaller model."
            ) from None
        if self._model.linears:  # Adapters may take half of the memory that is left.
            room = self._least(sizing.free_memory(self.device, self._settings)) // 2
            columns = min(room // column_bytes(self._model), MAX_LORA_RANK)
            self._max_lora_rank = 1 << columns.bit_length() - 1 if columns > 0 else 0
            self._max_lora_rank = self._least(self._max_lora_rank)
        return runner

    def engine(self, runner: Launcher) -> Engine:
        info, settings = self._info(self._memory.layout.blocks), self._settings
        if info.pooling or info.speech:  # Nobody reads along, so steps are as large as they can be.
            reuses = settings.reuse_prefixes and not info.is_bidirectional
            scheduler = Scheduler(info, UNPACED, self._groups, reuse_prefixes=reuses)
            warm_up(Engine(info, Scheduler(info, UNPACED, self._groups), runner))
            return Engine(info, scheduler, runner)
        itemsize = self._model.backend.dtype.itemsize
        read = weight_bytes(self.spec, settings, self._dtype.itemsize)
        shares = (
            token_bytes(self.spec, settings, itemsize) / read,
            state_bytes(self.spec, settings) / read,
        )
        specs = self.spec, self._speculation.spec.model if self._speculation.spec else None
        cost = calibrate(
            info, self._groups, runner, *specs, *shares, self._graph_sizes, self._unpacks
        )
        scheduler = Scheduler(
            info,
            cost,
            self._groups,
            reuse_prefixes=settings.reuse_prefixes,
            may_preempt=settings.may_preempt,
        )
        return Engine(info, scheduler, runner)

    def control(self, runner: Runner) -> RankControl:
        return RankControl(self._allocator, runner.caches, self._updater)

    def kv_heads(self, rank: int) -> range:
        """Which of the model's KV heads that rank holds, as a hand-off counts them."""
        if not self._pages:
            return range(rank, rank + 1)
        return split_heads(self._pages.num_heads, rank, self._group.size)

    def site(self) -> Site:
        identity = self.identity(
            None if self._settings.load_format == "dummy" else self._checkpoint
        )
        heads = self.kv_heads(self._stages.rank * self._group.size + self._group.rank)
        return Site(self._memory, heads, identity, self._settings.kv_transport)

    def identity(self, weights: Path | None) -> bytes:
        """Engines with the same one can use each other's KV."""
        backend = self._model.backend
        ranks = None if self._pages else (self._group.size, self._stages.size)
        layout = backend.name, backend.block_size, self._kv_dtype, ranks
        drafter = self._speculation.spec and self._speculation.spec.model
        digest = weights_digest(weights) if weights else b""
        spec = self.spec if self.spec.is_recurrent else replace(self.spec, max_drafts=0)
        return hashlib.sha256(repr((spec, drafter, layout, digest)).encode()).digest()

    def _least(self, number: int) -> int:
        """Among all ranks."""
        return self._stages.least(self._group.least(number))

    def _pool_shape(self, num_blocks: int) -> tuple[int, ...]:
        parts, heads = (self._pages.parts, len(self._pages.heads)) if self._pages else (1, 1)
        layout = self._layout
        return layout.planes, num_blocks, parts, heads, layout.page_bytes // (parts * heads)

    def _on_cpu(self) -> Runner:
        model = self._load(devices.cpu_backend(self._settings, self._warnings))
        num_blocks = self._num_blocks()
        self._memory: CacheMemory = HostMemory(self._pool_shape(num_blocks))
        self.on_progress(Progress("Preparing kernels"))
        records = model.backend.name == "cpu" and self._group.alone and model.replayable
        mode = Recordings() if records else Eager()
        return self._runner(model, num_blocks, mode, self._memory)

    def _runner(self, model: Decoder, num_blocks: int, mode: Eager, memory: CacheMemory) -> Runner:
        info = self._info(num_blocks)
        return Runner(model, info, mode, self._layout, memory.cache, self._drafter)

    def _on_gpu(self) -> Runner:
        from despina.kernels.cuda import CudaBackend, Policy, compiling_ahead

        device, limits = self.device, self._limits
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        policy = Policy(self.spec.max_drafts, self._settings.deterministic)
        samples = max_samples(limits.max_batch_size, limits.max_num_tokens, policy.max_drafts)
        with self._allocator.tagged("kv_cache"):
            backend = CudaBackend(device, self._dtype, limits.max_num_tokens, samples, None, policy)
        with self._allocator.tagged("weights"):
            model = self._load(backend)
        # Pinning a large array would wake an OpenMP team. Its threads then spin on every core, and
        # the next copy waits for whichever of them another thread has displaced.
        torch.set_num_threads(1)
        samples = self._info(1).max_samples  # Fewer, if the drafter could not be loaded.
        pool = self._allocator.graph_pool()
        graphs = Graphs(samples, limits.max_num_tokens, device, pool)
        # Largest first, so that the smaller fit in the memory that those have used.
        steps = [(rows, False) for rows in reversed(graphs.token_sizes)]
        steps += [(rows, True) for rows in reversed(graphs.sequence_sizes)]

        self.on_progress(Progress("Preparing kernels"))
        memory = GpuMemory(self._pool_shape(1), device)
        trial = self._runner(model.abridged(), 1, graphs, memory)
        with compiling_ahead():
            for rows, decode_only in steps:
                trial.warm_up(rows, decode_only=decode_only)
                if self._settings.lora_modules and model.linears:
                    trial.warm_up(rows, decode_only=decode_only, adapted=True)
        memory.copy(np.array([memory.address]), np.array([memory.address]), 16)  # To compile it.
        torch.cuda.empty_cache()
        trial.warm_up(limits.max_num_tokens, decode_only=False)
        trial.warm_up(samples, decode_only=True)
        num_blocks = self._num_blocks()  # What the trial holds, the real runner will need.
        del trial
        torch.cuda.empty_cache()

        with self._allocator.tagged("kv_cache"):
            self._memory = GpuMemory(self._pool_shape(num_blocks), device)
            runner = self._runner(model, num_blocks, graphs, self._memory)
        self._graph_sizes = graphs.token_sizes
        # A drafter's rounded head may be unpacked too, but no prompt waits for that.
        self._unpacks = backend.has_unpacked and bool(quantization_of(self.spec, self._settings))
        if not self._group.capturable:
            self._warnings.append(
                "The ranks share a GPU, so they talk through Gloo and replay no CUDA graphs. That "
                "is slow: give each rank a GPU, or lower the tensor-parallel size."
            )
        if not (self._group.capturable and model.replayable):
            return runner
        graphs.capturing = True
        for done, (rows, decode_only) in enumerate(steps):
            self.on_progress(Progress("Capturing CUDA graphs", done, len(steps)))
            runner.warm_up(rows, decode_only=decode_only)
        return runner

    def _load(self, backend: Backend) -> Decoder:
        self._kv_dtype = FP8 if self._settings.kv_cache_dtype == "fp8" else backend.dtype
        loading = ModelLoading(
            self._checkpoint,
            self.spec,
            self._settings,
            self._limits,
            self.device,
            self._dtype,
            self._warnings,
            self.on_progress,
        )
        self._model = loading.load(backend, self._group, self._stages)
        self.spec, self._updater = loading.spec, loading.updater
        sizes = self._limits.max_seq_len, self._limits.max_num_tokens
        free = sizing.free_memory(self.device, self._settings)
        self._drafter = self._speculation.load(self._model, self._dtype, *sizes, free)
        keeps = [*self._model.keeps]
        keeps += self._drafter.keeps(first_layer=len(keeps)) if self._drafter else ()
        self._layout = layout = CacheLayout(keeps, backend.block_size, self._kv_dtype)
        if not self._stages.alone:
            paged = (x.mixer for x in self.spec.layers if x.mixer.cached_values(1))
            layout.match(self._stages, dict.fromkeys(getattr(x, "window", None) for x in paged))
        self.lora_shapes = {  # Rank 0 adds those of the later stages.
            name: (linear.inputs.size, outputs.size)
            for linear in self._model.linears
            for name, outputs in linear.parts.items()
        }
        sizes = backend.block_size, self._limits.max_num_tokens
        self._groups = CacheGroups(*sizes, layout.windows, layout.snapshot_blocks)
        # Pages of one kind are handed off head by head. Others go whole, from rank to rank.
        self._pages = layout.uniform if self.spec.has_uniform_cache and self._stages.alone else None
        return self._model

    def _num_blocks(self) -> int:
        settings, device = self._settings, self.device
        block_bytes = self._stages.most(self._layout.block_bytes)
        for_media = media_bytes(
            self.spec, self._limits.max_seq_len, self._model.backend.dtype.itemsize
        )
        free = self._least(sizing.free_memory(device, settings) - for_media)
        if not self.spec.encoder:
            host_bytes = self._least(sizing.host_cache_bytes(settings, self._limits))
            self._num_host_blocks = host_bytes // block_bytes
        return sizing.size_cache(settings, self._limits, device, self._groups, block_bytes, free)

    def _info(self, num_blocks: int) -> EngineInfo:
        backend, form = self._model.backend, quantization_of(self.spec, self._settings)
        pooling = self.spec.pooling.info if self.spec.pooling else None
        return EngineInfo(
            architecture=self.spec.model_type,
            device=devices.describe(self.device, self._settings.num_ranks),
            kernels=backend.name,
            dtype=str(self._dtype).removeprefix("torch."),
            quantization=form.kind if form else None,
            vocab_size=self.spec.vocab_size * (pooling.num_segments if pooling else 1),
            max_seq_len=self._limits.max_seq_len,
            max_batch_size=self._limits.max_batch_size,
            max_num_tokens=self._limits.max_num_tokens,
            block_size=backend.block_size,
            num_blocks=num_blocks,
            num_host_blocks=self._num_host_blocks,
            num_cache_groups=len(self._groups.windows),
            num_stages=self._stages.size,
            is_bidirectional=bool(self.spec.encoder),
            encoder=encoder_info(self.spec),
            speech=self.spec.speech.info if self.spec.speech else None,
            pooling=pooling,
            speculation=self._speculation.info,
            deterministic=self._settings.deterministic,
            is_recurrent=self.spec.is_recurrent,
            hidden_size=self._model.embedding_size,
            num_layers=len(self.spec.layers),
            lora_shapes=self.lora_shapes,
            max_lora_rank=self._max_lora_rank,
            warnings=self._warnings + self._limits.warnings,
        )
