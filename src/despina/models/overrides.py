"""Applying `hf_overrides` to a checkpoint's config.json."""

from collections.abc import Mapping
from typing import Any

_ROPE_OBJECTS = {"rope_parameters", "rope_scaling"}  # Since `transformers` 5, and before.


def overridden(config: dict[str, Any], overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """As in vLLM, a value replaces the stored one, but a nested model's config is merged."""
    if not overrides:
        return config
    result = _with_plain_rope(config, overrides)
    for key, value in overrides.items():
        stored = result.get(key)
        is_model = isinstance(stored, dict) and (key == "text_config" or "model_type" in stored)
        result[key] = (
            overridden(result[key], value) if is_model and isinstance(value, dict) else value
        )
    return result


def _with_plain_rope(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which neither spelling of RoPE's settings hides an override in the other."""
    result, is_replaced = dict(config), bool(_ROPE_OBJECTS & overrides.keys())
    for key in _ROPE_OBJECTS if is_replaced or "rope_theta" in overrides else ():
        if isinstance(rope := result.get(key), dict) and "rope_theta" in rope:
            result[key] = rope = dict(rope)
            result["rope_theta"] = rope.pop("rope_theta")
        if is_replaced:
            result.pop(key, None)
    return result
