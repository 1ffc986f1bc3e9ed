"""Such a model's config, which only `transformers` can interpret."""

from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from despina.errors import StartupError
from despina.models.config import own_class_of
from despina.models.families import FAMILIES
from despina.system import trust
from despina.system.spelling import quoted

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_HEAD_FIELDS = {"num_attention_heads", "num_key_value_heads", "head_dim"}
_GENERATING = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration"


def cannot_run(path: Path, reason: str) -> StartupError:
    return StartupError(
        f"{path} describes a model that despina cannot run: {reason}. Serve a decoder-only "
        "language model whose layers are attention and feed-forward, or a text encoder."
    )


def pretrained_config(path: Path, config_json: dict[str, Any], *, pools: bool = False) -> Any:
    kind, named = config_json.get("model_type"), config_json.get("architectures")
    has_code = config_json.get("auto_map") if pools else own_class_of(config_json)
    is_known = isinstance(kind, str) and kind in CONFIG_MAPPING
    if has_code and trust.trusts_remote_code():
        # A copy of the class that `transformers` has is likely the older of the two.
        is_copy = f"{has_code}".endswith(f".{MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(f'{kind}')}")
        is_known = is_copy and kind not in FAMILIES
    if not (is_known or (has_code and trust.trusts_remote_code())):
        if has_code:
            raise StartupError(f"{path} describes a model with code of its own. {trust.ADVICE}.")
        raise cannot_run(path, f"this version of transformers knows no model_type {quoted(kind)}")
    is_for_text = not named or any(each in f"{named}" for each in _GENERATING)
    if (
        is_known
        and not pools
        and (kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or not is_for_text)
    ):
        name = named[0] if named and isinstance(named, list) else kind
        raise cannot_run(path, f"the architecture {name} is not a causal language model")
    try:
        if is_known:
            config = AutoConfig.for_model(
                **{x: config_json[x] for x in config_json if x != "auto_map"}
            )
        else:
            stored = AutoConfig.from_pretrained(path.parent, trust_remote_code=True)
            # Only its class is wanted, since `config_json` may hold overrides.
            config = type(stored).from_dict(config_json, name_or_path=str(path.parent))
    except Exception as error:  # Each model's class checks its fields in its own way.
        raise StartupError(f"{path} is not valid: {error}. Correct it.") from None
    if getattr(config, "is_encoder_decoder", False):
        raise cannot_run(path, f"{kind} has an encoder and a decoder")
    if others := set(getattr(config.get_text_config(), "layer_types", None) or ()) - _LAYER_TYPES:
        raise cannot_run(path, f"{kind} has layers of the type {min(others)}")
    return config


def common_fields(path: Path, config_json: dict[str, Any], *, pools: bool) -> dict[str, Any]:
    """As Llama's config names them."""
    text = pretrained_config(path, config_json, pools=pools).get_text_config()
    if not getattr(text, "vocab_size", None):
        raise cannot_run(path, f"{config_json['model_type']} reads no text")
    if _HEAD_FIELDS & set(getattr(text, "per_layer_attributes", None) or ()):
        raise cannot_run(path, f"this {config_json['model_type']} has layers with different heads")
    if not getattr(text, "num_attention_heads", None):
        raise cannot_run(path, f"{config_json['model_type']} has no attention")
    names = """vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads
        head_dim tie_word_embeddings max_position_embeddings"""
    fields: dict[str, Any] = {name: getattr(text, name, None) for name in names.split()}
    fields["max_position_embeddings"] = fields["max_position_embeddings"] or 2048
    if pools and fields["max_position_embeddings"] % 8 == 2:  # As in RoBERTa, two are not used.
        fields["max_position_embeddings"] -= 2
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Past this, a row's angles depend on its neighbours.
        fields["max_position_embeddings"] = rope["original_max_position_embeddings"]
    inner = getattr(text, "intermediate_size", None)
    fields["intermediate_size"] = inner if isinstance(inner, int) else 4 * text.hidden_size
    stored = config_json.get("dtype") or config_json.get("torch_dtype")
    return fields | {"model_type": config_json["model_type"], "dtype": stored}
