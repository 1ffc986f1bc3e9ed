"""A checkpoint's config.json, read if possible without `transformers`, which is slow to import."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

from despina.errors import StartupError
from despina.models.weights.quantization_config import Scheme, read_scheme

_Size = Annotated[int, msgspec.Meta(gt=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]

# What `transformers` assumes when config.json is silent.
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
MAX_HEAD_DIM = 256


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    rope_type: str = "default"
    rope_theta: _Positive = 10000.0
    partial_rotary_factor: float = 1.0
    factor: _Positive = 1.0
    original_max_position_embeddings: _Size
    # llama3
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    # yarn
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    truncate: bool = True


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    model_type: str
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    num_key_value_heads: _Size
    head_dim: _Size
    max_position_embeddings: _Size
    rope: Rope
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    hidden_act: str = "silu"
    dtype: str = "float32"
    sliding_window: _Size | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 0
    layer_types: list[str] | None = None
    scheme: Scheme | None = None  # If the checkpoint is quantised.
    borrowed: str | None = None  # Why it runs through `transformers`, if it does.
    stored_values: int = 0  # Of such a model, if its weights are here.

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias or self.model_type == "qwen2"

    @property
    def qk_norm(self) -> bool:
        return self.model_type == "qwen3"

    def window(self, layer: int) -> int | None:
        """How many positions the layer attends to; None is all."""
        if self.model_type == "mistral":
            return self.sliding_window
        if self.model_type == "llama" or not self.use_sliding_window:
            return None
        if self.layer_types:
            return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
        return self.sliding_window if layer >= self.max_window_layers else None


def count_parameters(config: ModelConfig) -> int:
    """Those of the matrices; norms and biases add next to nothing."""
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads)
    layer = heads * config.head_dim + 3 * config.intermediate_size
    tables = config.vocab_size * (1 if config.tie_word_embeddings else 2)
    return config.stored_values or config.hidden_size * (config.num_hidden_layers * layer + tables)


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    given = read_json(path)
    if "pretrained_config" in given or "build_config" in given or "mapping" in given:
        raise tensorrt_folder(folder)
    try:
        stored = given.get("quantization_config") or given.get("compression_config")
        scheme = msgspec.to_builtins(read_scheme(stored)) if stored else None
    except ValueError as error:
        raise StartupError(
            f"{path} has a quantization_config that despina cannot load: {error}. Serve the 16-bit "
            "checkpoint that it was made from, with --quantization."
        ) from None
    model_type, lack = given.get("model_type"), None
    named = given.get("architectures") or "ForCausalLM"
    if isinstance(model_type, str) and model_type in _DEFAULTS and "ForCausalLM" in f"{named}":
        config = _converted(path, given | {"scheme": scheme, "borrowed": None}, model_type)
        if fault := _contradiction(config):
            raise StartupError(f"{path} cannot be served: {fault}.")
        if not (lack := _lack(config)):
            return config
    from despina.models.transformers_backend.config import common_fields

    fields, reason = common_fields(path, given), f"despina has no code for {lack or model_type}"
    if scheme:
        raise StartupError(f"{reason}, and so cannot load {path}'s quantised weights. Use 16 bits.")
    stored_bytes = sum(each.stat().st_size for each in folder.glob("model*.safetensors"))
    stored_values = stored_bytes // (4 if fields["dtype"] in (None, "float32") else 2)
    return _converted(path, fields | {"borrowed": reason, "stored_values": stored_values}, "")


def _converted(path: Path, fields: dict[str, Any], family: str) -> ModelConfig:
    try:
        return msgspec.convert(_completed(fields, _DEFAULTS.get(family, {})), ModelConfig)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not valid: {error}. Correct it.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # Given bytes, it detects a byte-order mark.
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(
            f"{path} is not valid JSON: {error}. Correct it, or download it again."
        ) from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object. Correct it, or download it again.")
    return content


def tensorrt_folder(folder: Path) -> StartupError:
    return StartupError(
        f"{folder} was built for TensorRT-LLM. despina needs no engine: give it the Hugging Face "
        "checkpoint that this was built from, by folder or by hub name."
    )


def _completed(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The fields under today's names, with those that follow from others filled in."""
    fields = defaults | given
    fields = {name: value for name, value in fields.items() if value is not None}
    hidden, heads = fields.get("hidden_size"), fields.get("num_attention_heads")
    if isinstance(hidden, int) and isinstance(heads, int) and heads > 0:
        fields = {"num_key_value_heads": heads, "head_dim": hidden // heads} | fields
    if "torch_dtype" in fields:
        fields.setdefault("dtype", fields["torch_dtype"])
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if isinstance(rope, dict):
        inherited = {
            "rope_type": rope.get("type"),
            "rope_theta": fields.get("rope_theta"),
            "partial_rotary_factor": fields.get("partial_rotary_factor"),
            "original_max_position_embeddings": fields.get("max_position_embeddings"),
        }
        rope = {name: value for name, value in (inherited | rope).items() if value is not None}
    return fields | {"rope": rope}


def _lack(config: ModelConfig) -> str | None:
    if config.hidden_act not in ("silu", "swish"):
        return f"the hidden_act {config.hidden_act!r}"
    if config.rope.rope_type not in _ROPE_TYPES:
        return f"the rope_type {config.rope.rope_type!r}"
    return "a partial_rotary_factor" if config.rope.partial_rotary_factor != 1 else None


def _contradiction(config: ModelConfig) -> str | None:
    if config.head_dim % 2 or config.head_dim > MAX_HEAD_DIM:
        return f"head_dim is {config.head_dim}, and must be even and at most {MAX_HEAD_DIM}"
    if config.num_attention_heads % config.num_key_value_heads:
        return "num_attention_heads must be a multiple of num_key_value_heads"
    if config.layer_types and len(config.layer_types) < config.num_hidden_layers:
        return "layer_types must have an entry for each of num_hidden_layers"
    return None
