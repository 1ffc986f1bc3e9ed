"""Setting speculation up. Drafts change no answer, so a drafter that fails is only warned about."""

from collections.abc import Callable
from pathlib import Path

import torch

from despina.errors import StartupError
from despina.models.decoder import Decoder
from despina.models.drafters.base import Drafter
from despina.models.drafters.config import DrafterSpec, read_drafter
from despina.models.drafters.draft_model import DraftModel
from despina.models.drafters.heads import Eagle3, HeadLoader, Mtp
from despina.models.group import Group
from despina.models.native import NativeDecoder
from despina.models.sharding import expert_groups
from despina.models.sizes import quantization_of
from despina.models.specs import ModelSpec
from despina.models.weights.loader import Loader
from despina.models.weights.sources import DummyWeights, StoredWeights, Weights
from despina.protocol.generation import SpeculationInfo
from despina.protocol.messages import Progress
from despina.protocol.settings import EngineSettings
from despina.protocol.speculation import MAX_DRAFTS, read_speculative_config

_USUAL_DRAFTS = 3  # Also for lookups beside recurrent layers, where each draft takes memory.
_ROOM_FOR_HEADS = 8  # Rounding a head takes about six times its size for a moment.


class SpeculationSetup:
    info: SpeculationInfo | None = None
    spec: DrafterSpec | None = None  # Lookups need none.

    def __init__(
        self,
        checkpoint: Path,
        target: ModelSpec,
        settings: EngineSettings,
        warnings: list[str],
        on_progress: Callable[[Progress], None],
    ) -> None:
        self._target, self._settings, self._warnings = target, settings, warnings
        given = settings.speculative_config or ({"method": "ngram"} if settings.speculate else None)
        if not given:
            return
        try:
            if target.speech or target.pooling:
                raise StartupError("It is for models that generate text from text or images.")
            config = read_speculative_config(given, warnings)
            if config.method != "ngram":
                self.spec = read_drafter(config, checkpoint, target, settings, on_progress)
        except ValueError as error:
            self._give_up(f"speculative_config is not valid: {error}.")
        except StartupError as error:
            self._give_up(f"{error}")
        else:
            usual = _USUAL_DRAFTS if self.spec or target.is_recurrent else MAX_DRAFTS
            method = self.spec.method if self.spec else "ngram"
            self.info = SpeculationInfo(method, config.max_drafts or usual, config.adaptive)

    @property
    def max_drafts(self) -> int:
        return self.info.max_drafts if self.info else 0

    def load(
        self,
        target: Decoder,
        dtype: torch.dtype,
        max_seq_len: int,
        max_num_tokens: int,
        free_bytes: int,
    ) -> Drafter | None:
        """All ranks call it, and all or none get a drafter."""
        drafter = None
        try:
            if self.spec:
                sizes = max_seq_len, max_num_tokens, free_bytes
                drafter = self._load(self.spec, target, dtype, *sizes)
        except StartupError as error:
            self._give_up(f"The drafter cannot be loaded. {error}")
        if not target.group.least(drafter is not None) and self.spec:
            self._give_up("Another rank cannot load the drafter.")
        return drafter if self.spec else None

    def _load(
        self,
        drafter: DrafterSpec,
        target: Decoder,
        dtype: torch.dtype,
        max_seq_len: int,
        max_num_tokens: int,
        free_bytes: int,
    ) -> Drafter:
        spec, settings, device = drafter.model, self._settings, target.backend.device
        is_dummy = settings.load_format == "dummy"
        weights: Weights = (
            DummyWeights(device, dtype)
            if is_dummy
            else StoredWeights(drafter.folder, spec, device, dtype, may_be_pickled=True)
        )
        rounding = None
        if drafter.method == "mtp" and (is_dummy or not spec.quantization):
            rounding = quantization_of(spec, settings)
        groups = expert_groups(spec, settings) if drafter.method == "mtp" else 1
        sizes = max_seq_len, groups, Group(), max_num_tokens
        arguments = spec, weights, target.backend, target.group, rounding, *sizes
        if drafter.method == "draft_model":
            return DraftModel(Loader(*arguments), self._target.vocab_size)
        assert isinstance(target, NativeDecoder)
        loader = HeadLoader(*arguments)
        head_bytes = spec.vocab_size * spec.hidden_size * dtype.itemsize // target.group.size
        loader.rounds_head = device.type == "cuda" and free_bytes > _ROOM_FOR_HEADS * head_bytes
        return Eagle3(loader, target, drafter.eagle3) if drafter.eagle3 else Mtp(loader, target)

    def _give_up(self, reason: str) -> None:
        self.info = self.spec = None
        self._warnings.append(f"Speculation is off. {reason}")
