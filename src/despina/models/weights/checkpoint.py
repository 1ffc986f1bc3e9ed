"""From a model's name to a checked folder on this machine."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from despina.errors import StartupError
from despina.models.config import read_config, tensorrt_folder
from despina.models.files import read_json
from despina.models.sharding import check_divisible
from despina.models.specs import ModelSpec
from despina.models.weights import hub
from despina.protocol.messages import Progress
from despina.protocol.settings import EngineSettings
from despina.system.trust import trusts_remote_code

INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
PICKLED = "pytorch_model.bin"  # The original EAGLE heads are published only so.
TEMPLATES_FOLDER = "additional_chat_templates"
_SMALL_FILES = ["*.json", "*.jinja", f"{TEMPLATES_FOLDER}/*.jinja", "tokenizer.model"]
_SMALL_FILES += ["merges.txt", "vocab.txt"]
_DENSE_MODULES = "[0-9]_Dense/model.safetensors"  # Of sentence-transformers.
_SAMPLES, _SAMPLE_BYTES = 256, 256
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_DEFAULTS = EngineSettings()


def locate(
    model: str,
    settings: EngineSettings = _DEFAULTS,
    *,
    with_weights: bool,
    on_progress: Callable[[Progress], None],
) -> Path:
    """Download the model unless it is a folder. A wrong kind is refused before its weights come."""

    def weights_in(folder: Path) -> list[str]:
        _check_kind(model, folder, settings)
        return _weight_names(folder) if with_weights else []

    folder = Path(model).expanduser()
    if not is_local(model):
        patterns = ["config.json", *_small_files(), _DENSE_MODULES]
        folder = hub.fetch(model, patterns, settings.revision, weights_in, on_progress)
    _check_kind(model, folder, settings)
    if with_weights:
        weight_files(folder)
    return folder


def _check_kind(model: str, folder: Path, settings: EngineSettings) -> None:
    if folder.suffix == ".engine" or (folder.is_dir() and any(folder.glob("*.engine"))):
        raise tensorrt_folder(folder)
    if not folder.is_dir():
        raise StartupError(
            f"{model} is not a folder. Give the folder that holds a checkpoint's config.json, or "
            "a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if not (folder / "config.json").is_file():
        raise StartupError(
            f"{model} has no config.json. Give a Hugging Face checkpoint: config.json, "
            "tokenizer files and safetensors weights."
        )
    read_config(folder, settings.hf_overrides, settings.runner)


def config_of(model: str, settings: EngineSettings = _DEFAULTS) -> ModelSpec:
    """Checked for the number of ranks, without downloading any weights."""
    folder = locate(model, settings, with_weights=False, on_progress=lambda _: None)
    config = read_config(folder, settings.hf_overrides, settings.runner)
    check_divisible(config, settings)
    return config


def locate_tokenizer(name: str, revision: str | None) -> Path:
    if is_local(name):
        return Path(name).expanduser()
    return hub.fetch(name, ["tokenizer_config.json", *_small_files()], revision)


def locate_adapter(name: str) -> Path:
    if is_local(name):
        return Path(name).expanduser()
    return hub.fetch(name, ["adapter_config.json"], None, lambda _: ["adapter_model.safetensors"])


def locate_drafter(
    name: str, revision: str | None, with_weights: bool, on_progress: Callable[[Progress], None]
) -> Path:
    if is_local(name):
        return Path(name).expanduser()

    def fetch(weights_in: Callable[[Path], list[str]]) -> Path:
        return hub.fetch(name, ["config.json", "*.json"], revision, weights_in, on_progress)

    def usual(folder: Path) -> list[str]:
        return ([PICKLED] if (folder / PICKLED).is_file() else _weight_names(folder)) * with_weights

    folder = fetch(usual)
    is_missing = not all((folder / each).is_file() for each in usual(folder))
    return fetch(lambda _: [PICKLED]) if is_missing else folder


def tokenizer_files(folder: Path) -> dict[str, bytes]:
    paths = {path for pattern in _SMALL_FILES for path in folder.glob(pattern) if path.is_file()}
    return {str(x.relative_to(folder)): x.read_bytes() for x in paths if x.name != INDEX}


def is_local(name: str) -> bool:
    return Path(name).expanduser().exists() or not is_hub_name(name)


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name))


def weight_files(folder: Path, *, may_be_pickled: bool = False) -> list[Path]:
    files = [folder / name for name in _weight_names(folder)]
    if may_be_pickled and not files[0].is_file() and (folder / PICKLED).is_file():
        return [folder / PICKLED]
    if missing := [file.name for file in files if not file.is_file()]:
        raise StartupError(
            f"{folder} lacks the weights file {missing[0]}. Download it. Weights in another format "
            "can be rewritten as safetensors by `save_pretrained` in transformers."
        )
    return files


def weights_digest(folder: Path) -> bytes:
    """Of samples from all over the files, which is enough to tell a model from its fine-tunes."""
    digest = hashlib.sha256()
    for path in weight_files(folder):
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size := path.stat().st_size, size // _SAMPLES + 1):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.digest()


def _small_files() -> list[str]:
    return _SMALL_FILES + ["*.py"] * trusts_remote_code()


def _weight_names(folder: Path) -> list[str]:
    if (folder / _SINGLE).is_file() or not (folder / INDEX).is_file():
        return [_SINGLE]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in shards.values()
    ):
        raise StartupError(
            f"weight_map in {folder / INDEX} must name files beside it. Download it again."
        )
    return sorted(set(shards.values()))
