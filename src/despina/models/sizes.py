"""The memory that one rank of a model takes, worked out from its config."""

from despina.models.specs import ModelSpec
from despina.models.specs.experts import mixtures_of
from despina.models.weights.quantization_config import QuantizationConfig
from despina.protocol.media import MAX_IMAGE_TOKENS, EncoderInfo
from despina.protocol.settings import EngineSettings

GIB = 2**30

_ENCODED_TOKENS = 8192  # Whose embeddings are kept.
_TOWER_COPIES = 16  # Of an image's patches, that a tower's layer holds at once.


def quantization_of(spec: ModelSpec, settings: EngineSettings) -> QuantizationConfig | None:
    if spec.quantization or settings.quantization is None or settings.quantization == "stored":
        return spec.quantization
    return QuantizationConfig("other", settings.quantization)


def weight_bytes(spec: ModelSpec, settings: EngineSettings, itemsize: int = 2) -> int:
    table, ranks = spec.vocab_size * spec.hidden_size, settings.tp_size
    shared_head = spec.tie_word_embeddings and ranks == 1
    tables = table + (0 if shared_head else table // ranks)  # Each rank holds all embeddings.
    tables = table if settings.pp_size > 1 else tables  # A stage has the one or the other.
    layers = packed = spec.num_parameters - table * (1 if spec.tie_word_embeddings else 2)
    if (form := quantization_of(spec, settings)) and form.experts_only:
        packed = sum(each.num_experts * each.expert_parameters for each in mixtures_of(spec))
    plain = tables + (layers - packed) // settings.num_ranks
    return plain * itemsize + int(packed // settings.num_ranks * _value_bytes(form, itemsize))


def _value_bytes(form: QuantizationConfig | None, itemsize: int) -> float:
    """With its share of the scales."""
    if form is None:
        return itemsize
    if form.kind == "fp4":
        return 0.5 + 2 / (form.group or 32)
    return 0.5 + 4 / 128 if form.kind == "int4" else 1 + (4 / form.group if form.group else 0)


def token_bytes(spec: ModelSpec, settings: EngineSettings, itemsize: int = 2) -> int:
    """Of the KV cache."""
    values = sum(each.cached_values(settings.tp_size) for each in spec.blocks)
    itemsize = 1 if settings.kv_cache_dtype == "fp8" else itemsize
    return values * itemsize // settings.pp_size


def state_bytes(spec: ModelSpec, settings: EngineSettings) -> int:
    """Of one sequence's recurrent states."""
    return sum(each.state_bytes(settings.tp_size) for each in spec.blocks) // settings.pp_size


def encoder_info(spec: ModelSpec) -> EncoderInfo | None:
    if spec.speech:
        token_rows = len(spec.speech.layers) / len(spec.layers)
        return EncoderInfo(cache_tokens=_ENCODED_TOKENS, token_rows=token_rows, pair_rows=0)
    if not (vision := spec.vision):
        return None
    row_products = sum(each.num_active for each in spec.blocks)
    return EncoderInfo(
        cache_tokens=_ENCODED_TOKENS,
        token_rows=vision.token_products / row_products,
        pair_rows=vision.pair_products / row_products,
        bidirectional=spec.has_bidirectional_images,
        token_side=vision.token_side,
        image_side=vision.image_size,
    )


def media_bytes(spec: ModelSpec, max_seq_len: int, itemsize: int) -> int:
    """For the encoder's results, and for its work on the largest image."""
    if spec.speech:
        copies = _TOWER_COPIES * spec.speech.info.num_tokens
        return (_ENCODED_TOKENS + copies) * spec.hidden_size * itemsize
    if not (vision := spec.vision):
        return 0
    largest = (vision.image_size // vision.token_side) ** 2 or min(max_seq_len, MAX_IMAGE_TOKENS)
    levels = 1 + len(vision.deepstack_visual_indexes)
    results = (_ENCODED_TOKENS + largest) * levels * spec.hidden_size
    return (
        results + largest * vision.merge_size**2 * vision.hidden_size * _TOWER_COPIES
    ) * itemsize


def in_gib(num_bytes: int) -> str:
    return f"{num_bytes / GIB:,.1f} GiB"
