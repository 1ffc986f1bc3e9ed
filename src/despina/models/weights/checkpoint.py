"""From a model's name to a checked folder on this machine."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from despina.errors import StartupError
from despina.models.config import read_config, read_json, tensorrt_folder
from despina.models.sharding import check_divisible
from despina.models.specs import ModelSpec
from despina.protocol.messages import Progress
from despina.protocol.settings import EngineSettings
from despina.system.trust import trusts_remote_code

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
TEMPLATES_FOLDER = "additional_chat_templates"
_SMALL_FILES = ["*.json", "*.jinja", f"{TEMPLATES_FOLDER}/*.jinja", "tokenizer.model", "merges.txt"]
_NESTED_FILES = ["*/*.json", "*/*.py"]  # In the hub's patterns, a star matches slashes too.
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
    folder, local = Path(model).expanduser(), is_local(model)
    if not local:
        folder = _download(model, ["config.json", *_small_files()], settings.revision, on_progress)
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
    read_config(folder, settings.hf_overrides)
    if with_weights:
        if not local:
            names = ["config.json", *_weight_names(folder)]
            folder = _download(model, names, settings.revision, on_progress)
        weight_files(folder)
    return folder


def config_of(model: str, settings: EngineSettings = _DEFAULTS) -> ModelSpec:
    """Checked for the number of ranks, without downloading any weights."""
    folder = locate(model, settings, with_weights=False, on_progress=lambda _: None)
    config = read_config(folder, settings.hf_overrides)
    check_divisible(config, settings.tp_size)
    return config


def locate_tokenizer(name: str, revision: str | None) -> Path:
    if is_local(name):
        return Path(name).expanduser()
    return _download(name, ["tokenizer_config.json", *_small_files()], revision)


def locate_adapter(name: str) -> Path:
    if is_local(name):
        return Path(name).expanduser()
    return _download(name, ["adapter_config.json", "adapter_model.safetensors"])


def tokenizer_files(folder: Path) -> dict[str, bytes]:
    paths = {path for pattern in _SMALL_FILES for path in folder.glob(pattern) if path.is_file()}
    return {str(x.relative_to(folder)): x.read_bytes() for x in paths if x.name != _INDEX}


def is_local(name: str) -> bool:
    return Path(name).expanduser().exists() or not is_hub_name(name)


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name))


def weight_files(folder: Path) -> list[Path]:
    files = [folder / name for name in _weight_names(folder)]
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
    if (folder / _SINGLE).is_file() or not (folder / _INDEX).is_file():
        return [_SINGLE]
    shards = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in shards.values()
    ):
        raise StartupError(
            f"weight_map in {folder / _INDEX} must name files beside it. Download it again."
        )
    return sorted(set(shards.values()))


def _download(
    model: str,
    patterns: list[str],
    revision: str | None = None,
    on_progress: Callable[[Progress], None] = lambda _: None,
) -> Path:
    """The first pattern is a file's name. The rest come from the commit that it came from.

    A mirror may serve an older commit than the one that the model's description names.
    """
    from huggingface_hub import errors, hf_hub_download, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    stage = f"Downloading {model}"

    class Reporter(tqdm):
        """Stands in for the hub's bars. The one that counts bytes on disk is passed on."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})
            self._counts_bytes = options.get("name") == "huggingface_hub.snapshot_download"

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self._counts_bytes and self.total:
                on_progress(Progress(stage, int(self.n), int(self.total)))

    try:
        commit = revision
        with suppress(errors.RemoteEntryNotFoundError):  # The caller names what is missing.
            first = hf_hub_download(model, patterns[0], revision=revision, tqdm_class=Reporter)
            commit = Path(first).parent.name
        wanted: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": _NESTED_FILES}
        return Path(snapshot_download(model, revision=commit, tqdm_class=Reporter, **wanted))
    except errors.GatedRepoError:
        raise StartupError(
            f"{model} is gated. Ask for access on its Hugging Face page, and run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(
            f"{model} has no revision {revision!r}. Give one of its branches, tags or commits."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartupError(
            f"{model} is neither a folder nor a model on the Hugging Face hub. Check the name; "
            "for a private model, run `hf auth login`."
        ) from None
    except Exception as error:  # The hub passes on whatever its HTTP libraries raise.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise StartupError(
            f"{model} is not a folder, and could not be downloaded: {cause}. Check the name, the "
            "network and the disk, or give a local folder."
        ) from None
