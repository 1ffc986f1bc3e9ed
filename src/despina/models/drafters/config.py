"""Finding a drafter's files, and reading its architecture from them. No tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from despina.errors import StartupError
from despina.models.config import described, read_config, read_mtp
from despina.models.families import FAMILIES
from despina.models.families.base import Unsupported
from despina.models.files import read_json
from despina.models.sharding import check_divisible
from despina.models.specs import AttentionSpec, Count, ModelSpec, Size
from despina.models.weights.checkpoint import locate_drafter
from despina.protocol.messages import Progress
from despina.protocol.settings import EngineSettings
from despina.protocol.speculation import Method, SpeculativeConfig

_EAGLE3_FAMILIES = "llama", "qwen3"


class Eagle3Options(msgspec.Struct, frozen=True):
    """What an EAGLE-3 head's config.json has beside the fields of its one layer."""

    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    eagle_aux_hidden_state_layer_ids: tuple[Count, ...] = ()  # Whose inputs it reads.
    use_aux_hidden_state: bool = True
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


@dataclass(frozen=True)
class DrafterSpec:
    method: Method
    folder: Path
    model: ModelSpec
    eagle3: Eagle3Options | None = None


def read_drafter(
    config: SpeculativeConfig,
    checkpoint: Path,
    target: ModelSpec,
    settings: EngineSettings,
    on_progress: Callable[[Progress], None],
) -> DrafterSpec:
    """Downloads it, if need be. Raises `StartupError`."""
    if settings.pp_size > 1:
        raise StartupError("With pipeline parallelism, only ngram can draft.")
    if config.method == "mtp":
        drafter = DrafterSpec("mtp", checkpoint, read_mtp(checkpoint, settings.hf_overrides))
    else:
        assert config.model
        with_weights = settings.load_format != "dummy"
        folder = locate_drafter(config.model, config.revision, with_weights, on_progress)
        stored = read_json(folder / "config.json")
        is_eagle3 = "draft_vocab_size" in stored or "Eagle3" in f"{stored.get('architectures')}"
        if config.method == "eagle3" or (is_eagle3 and not config.method):
            drafter = _eagle3(folder, stored, target)
        else:
            drafter = _draft_model(folder)
    if target.not_native and drafter.method != "draft_model":
        raise StartupError(f"{target.not_native}, so only ngram or draft_model can draft for it.")
    check_divisible(drafter.model, settings)
    return drafter


def _draft_model(folder: Path) -> DrafterSpec:
    model = read_config(folder, runner="generate")
    if model.not_native or model.is_recurrent or model.speech:
        raise StartupError(f"{folder} must be of a native family, with no recurrent layers.")
    return DrafterSpec("draft_model", folder, replace(model, vision=None))


def _eagle3(folder: Path, stored: dict[str, Any], target: ModelSpec) -> DrafterSpec:
    """The original layout has all fields side by side. `speculators` nests those of the layer."""
    path, layer, depth = folder / "config.json", stored, len(target.layers)
    if isinstance(nested := stored.get("transformer_layer_config"), dict):
        layer, stored = nested, {"norm_before_residual": True} | stored
    try:
        fields = stored | (stored.get("eagle_config") or {})
        options = msgspec.convert({k: x for k, x in fields.items() if x is not None}, Eagle3Options)
        if (kind := layer.get("model_type", "llama")) not in _EAGLE3_FAMILIES:
            raise Unsupported(f"a layer of {kind}")
        model = described(path, FAMILIES[kind], layer | {"model_type": kind})
        if len(model.layers) > 1 or not options.use_aux_hidden_state:
            raise Unsupported("more than one layer, or no use_aux_hidden_state")
    except (msgspec.ValidationError, TypeError, Unsupported) as error:
        raise StartupError(f"{path} is no EAGLE-3 head that despina can run: {error}.") from None
    taps = options.eagle_aux_hidden_state_layer_ids or (2, depth // 2, depth - 3)
    width = options.target_hidden_size or model.hidden_size
    if width != target.hidden_size or not all(0 <= each <= depth for each in taps):
        raise StartupError(
            f"{folder} reads layers {list(taps)} of a model that is {width} wide, but this one has "
            f"{depth} layers and is {target.hidden_size} wide. Give a head that was trained for it."
        )
    attention, mlp, _ = model.layers[0]
    assert isinstance(attention, AttentionSpec)
    attention = replace(attention, norm="layers.0.hidden_norm", input_size=2 * model.hidden_size)
    model = replace(
        model,
        layers=(model.layers[0]._replace(mixer=attention, feed_forward=mlp),),
        vocab_size=options.draft_vocab_size or model.vocab_size,
        tie_word_embeddings=False,
        renames=(("midlayer.", "layers.0."),),
    )
    options = msgspec.structs.replace(options, eagle_aux_hidden_state_layer_ids=taps)
    return DrafterSpec("eagle3", folder, model, options)
