"""From a checkpoint's folder to an engine that is ready to step."""

from collections.abc import Callable
from pathlib import Path

import torch

from despina.engine import devices, sizing
from despina.engine.calibration import calibrate
from despina.engine.engine import Engine
from despina.engine.graphs import Eager, Graphs
from despina.engine.runner import Runner
from despina.engine.scheduler import Scheduler
from despina.errors import StartupError
from despina.generation import EngineInfo
from despina.kernels.interface import Backend
from despina.messages import Progress
from despina.models.config import read_config
from despina.models.llama import Llama
from despina.models.weights import DummyWeights, StoredWeights, Weights
from despina.settings import EngineSettings


def start_engine(
    checkpoint: Path,
    settings: EngineSettings,
    on_progress: Callable[[Progress], None] = lambda _: None,
) -> Engine:
    """Raises `StartupError`. Step it on this thread, whose OpenMP team and stream it has."""
    try:
        return _Startup(checkpoint, settings, on_progress).engine()
    except torch.OutOfMemoryError:
        raise StartupError(
            "The model does not fit: the GPU ran out of memory. Stop other programs there, lower "
            "--max-num-tokens, --max-batch-size or --kv-cache-tokens, or serve a smaller model."
        ) from None


class _Startup:
    def __init__(
        self, checkpoint: Path, settings: EngineSettings, on_progress: Callable[[Progress], None]
    ) -> None:
        self._checkpoint, self._settings, self._report = checkpoint, settings, on_progress
        self._config = read_config(checkpoint)
        self._warnings: list[str] = []
        self._device = devices.choose_device(settings, self._warnings)
        self._dtype = devices.choose_dtype(self._config, settings, self._device)
        self._limits = sizing.choose_limits(self._config, settings, self._device)

    def engine(self) -> Engine:
        sizing.check_weights_fit(self._config, self._dtype, self._device)
        info, runner, sizes = self._on_gpu() if self._device.type == "cuda" else self._on_cpu()
        cost = calibrate(info, runner, self._config, sizes)
        settings = self._settings
        scheduler = Scheduler(
            info, cost, reuse_prefixes=settings.reuse_prefixes, may_preempt=settings.may_preempt
        )
        return Engine(info, scheduler, runner)

    def _on_cpu(self) -> tuple[EngineInfo, Runner, list[int]]:
        model = self._load(devices.cpu_backend(self._warnings))
        info = self._info(model, self._num_blocks(model, sizing.free_memory(self._device)))
        self._report(Progress("Preparing kernels"))
        return info, Runner(model, info, Eager()), []

    def _on_gpu(self) -> tuple[EngineInfo, Runner, list[int]]:
        from despina.kernels.cuda import CudaBackend, compiling_ahead

        device, limits = self._device, self._limits
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        model = self._load(
            CudaBackend(device, self._dtype, limits.max_num_tokens, limits.max_batch_size)
        )
        graphs = Graphs(limits.max_batch_size, limits.max_num_tokens, device)
        # Largest first, so that the smaller fit in the memory that those have used.
        steps = [(rows, False) for rows in reversed(graphs.token_sizes)]
        steps += [(rows, True) for rows in reversed(graphs.sequence_sizes)]

        self._report(Progress("Preparing kernels"))
        trial = Runner(model.first_layers(1), self._info(model, num_blocks=1), graphs)
        with compiling_ahead():
            for rows, decode_only in steps:
                trial.rehearse(rows, decode_only=decode_only)
        torch.cuda.empty_cache()
        trial.rehearse(limits.max_num_tokens, decode_only=False)
        trial.rehearse(limits.max_batch_size, decode_only=True)
        # What the trial holds now, the real runner and its graphs will need.
        num_blocks = self._num_blocks(model, sizing.free_memory(device))
        del trial
        torch.cuda.empty_cache()

        info = self._info(model, num_blocks)
        runner = Runner(model, info, graphs)
        graphs.capturing = True
        for done, (rows, decode_only) in enumerate(steps):
            self._report(Progress("Capturing CUDA graphs", done, len(steps)))
            runner.rehearse(rows, decode_only=decode_only)
        return info, runner, graphs.token_sizes

    def _load(self, backend: Backend) -> Llama:
        def report(layers: int) -> None:
            self._report(Progress("Loading weights", layers, self._config.num_hidden_layers))

        report(0)
        weights: Weights
        if self._settings.load_format == "dummy":
            weights = DummyWeights(self._device, self._dtype)
        else:
            weights = StoredWeights(self._checkpoint, self._device, self._dtype)
        return Llama(self._config, weights, backend, self._limits.max_seq_len, report)

    def _num_blocks(self, model: Llama, free: int) -> int:
        backend, heads = model.backend, model.heads
        token_bytes = len(model.layers) * 2 * heads.num_kv * heads.dim * backend.dtype.itemsize
        return sizing.size_cache(
            self._settings, self._limits, self._device, backend.block_size, token_bytes, free
        )

    def _info(self, model: Llama, num_blocks: int) -> EngineInfo:
        return EngineInfo(
            architecture=self._config.model_type,
            device=devices.describe(self._device),
            kernels=model.backend.name,
            dtype=str(self._dtype).removeprefix("torch."),
            vocab_size=self._config.vocab_size,
            max_seq_len=self._limits.max_seq_len,
            max_batch_size=self._limits.max_batch_size,
            max_num_tokens=self._limits.max_num_tokens,
            block_size=model.backend.block_size,
            num_blocks=num_blocks,
            warnings=self._warnings + self._limits.warnings,
        )
