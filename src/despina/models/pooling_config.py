"""Whether a checkpoint is for embeddings or scores, and how sentence-transformers would pool it."""

from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec

from despina.errors import StartupError
from despina.models.files import read_json, read_json_value
from despina.models.specs import Size
from despina.models.specs.pooling import DenseSpec, PoolingMode, PoolingSpec
from despina.protocol.generation import PoolingInfo

Fields = TypeVar("Fields")

_CLASSIFIER = "ForSequenceClassification"
_MODULES = "modules.json"
_WITHOUT_LM_HEAD = "Model", "ForMaskedLM", "ForPreTraining", _CLASSIFIER
# Before version 5.4, each mode had a key of its own.
_OLD_MODES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}
_OLD_MODES |= {x: x for x in ("lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens")}


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Transformer(msgspec.Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False


class _Tokenizer(msgspec.Struct):
    model_max_length: float | None = None  # It is 1e30 where there is no limit.


class _Model(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class _Dense(msgspec.Struct):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False


def is_classifier(config: dict[str, Any]) -> bool:
    return _architecture(config).endswith(_CLASSIFIER)


def _architecture(config: dict[str, Any]) -> str:
    named = config.get("architectures")
    return f"{named[0]}" if named and isinstance(named, list) else ""


def is_for_pooling(folder: Path, config: dict[str, Any]) -> bool:
    name = _architecture(config)
    lacks_head = name.endswith(_WITHOUT_LM_HEAD) and not name.endswith("LMHeadModel")
    generates = "AutoModelForCausalLM" in f"{config.get('auto_map')}"
    return (folder / _MODULES).is_file() or (lacks_head and not generates)


def read_pooling(folder: Path, config: dict[str, Any], default: PoolingMode) -> PoolingSpec:
    """A checkpoint without those files gets the `default` mode, and unit vectors."""
    model = _read(folder / "config_sentence_transformers.json", _Model)
    body = _read(folder / "sentence_bert_config.json", _Transformer)
    longest = _read(folder / "tokenizer_config.json", _Tokenizer).model_max_length
    max_seq_len = body.max_seq_length or int(min(longest or 0, 2**31)) or None
    prompts = {name: text for name, text in model.prompts.items() if text}
    info = PoolingInfo(
        normalises=not (folder / _MODULES).is_file(),
        lower_case=body.do_lower_case,
        prompts=prompts,
        default_prompt=prompts.get(model.default_prompt_name or "", ""),
    )
    if is_classifier(config):
        return PoolingSpec("cls", (), max_seq_len, _for_scores(info, config, model))
    mode, dense = default, list[DenseSpec]()
    for module in _read(folder / _MODULES, list[_Module], absent=[]):
        path, kind = folder / module.path / "config.json", module.type.rpartition(".")[2]
        if kind == "Pooling":
            mode = _mode(path, has_prompts=bool(prompts))
        elif kind == "Dense" and not info.normalises:
            dense.append(_dense(path, module.path))
        elif kind == "Normalize":
            info = msgspec.structs.replace(info, normalises=True)
        elif kind != "Transformer" or module.path:
            raise _cannot_serve(folder / _MODULES, f"its module {module.type}")
    return PoolingSpec(mode, tuple(dense), max_seq_len, info)


def _for_scores(info: PoolingInfo, config: dict[str, Any], model: _Model) -> PoolingInfo:
    if (labels := len(config.get("id2label") or "") or config.get("num_labels", 2)) != 1:
        raise StartupError(
            f"This classifier has {labels} labels. despina serves only cross-encoders, which have "
            "one. Serve it as an ONNX or Python model in a repository."
        )
    activation = (
        model.activation_fn
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if not activation.endswith(("Sigmoid", "Identity")):
        raise _cannot_serve(Path("config.json"), f"the activation {activation}")
    scoring = "sigmoid" if activation.endswith("Sigmoid") else "logit"
    return msgspec.structs.replace(info, normalises=False, scoring=scoring)


def _mode(path: Path, *, has_prompts: bool) -> PoolingMode:
    config = read_json(path)
    old = [mode for key, mode in _OLD_MODES.items() if config.get(f"pooling_mode_{key}")]
    given = config.get("pooling_mode") or old or "mean"
    mode: Any = given[0] if isinstance(given, list) and len(given) == 1 else given
    if mode not in get_args(PoolingMode):
        raise _cannot_serve(path, f"the pooling mode {mode}")
    if has_prompts and not config.get("include_prompt", True):
        raise _cannot_serve(path, "include_prompt: false")
    return mode  # type: ignore[no-any-return]


def _dense(path: Path, folder: str) -> DenseSpec:
    dense = _read(path, _Dense)
    if dense.use_residual or not dense.activation_function.endswith(("Tanh", "Identity")):
        raise _cannot_serve(path, "a residual, or any activation but Tanh")
    tanh = dense.activation_function.endswith("Tanh")
    return DenseSpec("linear", dense.in_features, dense.out_features, tanh, dense.bias, folder)


def _read(path: Path, kind: type[Fields], absent: Any = None) -> Fields:
    try:
        given = read_json_value(path) if path.is_file() else {} if absent is None else absent
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not valid: {error}. Correct it.") from None


def _cannot_serve(path: Path, what: str) -> StartupError:
    return StartupError(
        f"{path} asks for {what}, which despina lacks. Serve it as a Python model in a repository."
    )
