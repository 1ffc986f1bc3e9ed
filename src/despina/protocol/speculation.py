"""`speculative_config`, as vLLM or TensorRT-LLM spells it.

Drafts change no answer. So what despina cannot follow is warned about, and the server starts.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from despina.system.spelling import quoted

Method = Literal["ngram", "mtp", "eagle3", "draft_model"]

MAX_DRAFTS = 15

_METHODS: dict[str, Method] = {
    **dict.fromkeys(["ngram", "ngram_gpu", "[ngram]"], "ngram"),
    **dict.fromkeys(["draft_model", "drafttarget"], "draft_model"),
    "eagle3": "eagle3",
    "mtp": "mtp",
}
_TENSORRT_KEYS = {
    "decoding_type": "method",
    "speculative_model": "model",
    "speculative_model_dir": "model",
    "max_draft_len": "num_speculative_tokens",
    "num_nextn_predict_layers": "num_speculative_tokens",
}


class SpeculativeConfig(NamedTuple):
    method: Method | None  # None leaves it to the model's config.json.
    model: str | None = None
    revision: str | None = None
    max_drafts: int | None = None
    adaptive: bool = True  # Or else every step has the most drafts.


class _Given(msgspec.Struct):
    method: str | None = None
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: Annotated[int, msgspec.Meta(gt=0)] | None = None
    adaptive: bool = True


def read_speculative_config(given: Mapping[str, Any], warnings: list[str]) -> SpeculativeConfig:
    """Raises `ValueError`."""
    fields = {_TENSORRT_KEYS.get(key, key): x for key, x in given.items() if x is not None}
    asked = msgspec.convert(fields, _Given, strict=False)
    named = (asked.method or "").lower()
    method = "mtp" if named.endswith("_mtp") else _METHODS.get(named or asked.model or "")
    if not method and (named or not asked.model):
        raise ValueError(
            f"its method must be ngram, mtp, eagle3 or draft_model, not {quoted(asked.method)}"
        )
    if method in ("eagle3", "draft_model") and not asked.model:
        raise ValueError(f"{method} needs a model, by folder or by hub name")
    if unread := [key for key in fields if key not in _Given.__struct_fields__]:
        warnings.append(f"In speculative_config, these are ignored: {quoted(', '.join(unread))}.")
    if (count := asked.num_speculative_tokens) and count > MAX_DRAFTS:
        warnings.append(f"num_speculative_tokens is lowered to {MAX_DRAFTS}, which is the most.")
    count = count and min(count, MAX_DRAFTS)
    return SpeculativeConfig(method, asked.model, asked.revision, count, asked.adaptive)
