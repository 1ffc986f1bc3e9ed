"""Loading one rank's share of a model, of whichever kind it is."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from despina.engine.sizing import Limits
from despina.errors import StartupError
from despina.kernels.interface import Backend
from despina.models.decoder import Decoder
from despina.models.encoder import BertEncoder
from despina.models.group import Group
from despina.models.native import NativeDecoder
from despina.models.pooling import Pooler
from despina.models.sharding import expert_groups, split_layers
from despina.models.sizes import quantization_of
from despina.models.specs import ModelSpec
from despina.models.updates import WeightUpdater
from despina.models.vision import load_tower
from despina.models.weights.loader import Loader
from despina.models.weights.sources import DummyWeights, StoredWeights, Weights, spread_over_experts
from despina.models.whisper import WhisperDecoder
from despina.protocol.messages import Progress
from despina.protocol.settings import EngineSettings


class ModelLoading:
    updater: WeightUpdater | str = (  # Or why there is none.
        "Only the weights of a native model that generates can be replaced. Restart the server."
    )

    def __init__(
        self,
        checkpoint: Path,
        spec: ModelSpec,
        settings: EngineSettings,
        limits: Limits,
        device: torch.device,
        dtype: torch.dtype,
        warnings: list[str],
        on_progress: Callable[[Progress], None],
    ) -> None:
        self.spec = spec  # It loses a vision tower that cannot be loaded.
        self._checkpoint, self._settings, self._limits = checkpoint, settings, limits
        self._device, self._dtype = device, dtype
        self._warnings, self._on_progress = warnings, on_progress

    def load(self, backend: Backend, group: Group, stages: Group) -> Decoder:
        if self.spec.not_native:
            model = self._load_from_transformers(backend)
        else:
            model = self._load_native(backend, group, stages)
        if self.spec.pooling:
            model.pooler = Pooler(self.spec.pooling, self._weights_in)
        return model

    def _load_from_transformers(self, backend: Backend) -> Decoder:
        from despina.models.transformers_backend.model import load_model

        self._on_progress(Progress("Loading weights"))
        self._warnings.append(
            f"{self.spec.not_native}, so this model runs through its definition in transformers. "
            "That is slower."
        )
        dummy, limits = self._settings.load_format == "dummy", self._limits
        sizes = limits.max_seq_len, limits.max_num_tokens
        overrides = self._settings.hf_overrides
        return load_model(
            self._checkpoint,
            self.spec,
            backend,
            self._dtype,
            *sizes,
            dummy=dummy,
            overrides=overrides,
        )

    def _load_native(self, backend: Backend, group: Group, stages: Group) -> Decoder:
        def report(layers: int) -> None:
            self._on_progress(Progress("Loading weights", layers, len(ours)))

        ours = split_layers(self.spec, stages.rank, stages.size)
        report(0)
        spec, rounding = self.spec, quantization_of(self.spec, self._settings)
        if not isinstance(weights := self._weights_in(""), StoredWeights):
            spec = spread_over_experts(spec)
        else:
            rounding = None if spec.quantization else rounding
            if self._settings.kv_cache_dtype == "fp8" and (scale := weights.largest_kv_scale()) > 1:
                self._warnings.append(
                    f"The checkpoint's KV scales reach {scale:.3g}, so values will saturate in "
                    "an fp8 cache, which has no scales. Leave --kv-cache-dtype out."
                )
        sizes = (
            self._limits.max_seq_len,
            expert_groups(spec, self._settings),
            stages,
            self._limits.max_num_tokens,
        )
        loader = Loader(spec, weights, backend, group, rounding, *sizes)
        kind = BertEncoder if spec.encoder else WhisperDecoder if spec.speech else NativeDecoder
        model: Decoder = kind(loader, report)
        if spec.vision and not stages.rank:
            self._load_tower(model, loader)
        if self.spec.vision:
            self.updater = "A vision tower's weights cannot be replaced. Use --language-model-only."
        elif not (spec.pooling or spec.speech):
            self.updater = WeightUpdater(loader, self._settings, self._dtype)
        if unused := loader.unused():
            self._warnings.append(
                f"{len(unused)} of the checkpoint's tensors are not used, such as "
                f"{', '.join(unused[:3])}. Answers may be wrong: check that config.json belongs "
                "to these weights."
            )
        if loader.dequantised:
            self._warnings.append(
                f"{len(loader.dequantised)} quantised weights, such as {loader.dequantised[0]}, "
                "are kept unpacked, since their groups cannot be split or joined as this needs. "
                "That takes more memory and time. Try another tensor-parallel size."
            )
        return model

    def _load_tower(self, model: Decoder, loader: Loader) -> None:
        """Some checkpoints are published with their text model alone."""
        try:
            model.encode_media = load_tower(loader).encode
        except StartupError as error:
            self._warnings.append(f"It takes no images. {error}")
            self.spec = replace(self.spec, vision=None)

    def _weights_in(self, subfolder: str) -> Weights:
        if self._settings.load_format == "dummy":
            return DummyWeights(self._device, self._dtype)
        return StoredWeights(self._checkpoint / subfolder, self.spec, self._device, self._dtype)
