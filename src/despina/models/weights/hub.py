"""Downloading from the Hugging Face hub, and falling back on its cache."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from despina.errors import StartupError
from despina.protocol.messages import Progress

logger = logging.getLogger(__name__)

# In the hub's patterns, a star matches slashes too. sentence-transformers numbers its modules.
_NESTED_FILES = ["[!0-9]*/*.json", "*/*.py"]


def fetch(
    model: str,
    patterns: list[str],
    revision: str | None,
    weights_in: Callable[[Path], list[str]] = lambda _: [],
    on_progress: Callable[[Progress], None] = lambda _: None,
) -> Path:
    """Download the model. If the hub fails, give a cached snapshot that has the weights.

    `patterns` are the small files, from which `weights_in` finds the names of the large ones. A
    snapshot need not have every small file: `transformers` fetches only those it reads.
    """
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    def is_whole(folder: Path) -> bool:
        has_first = (folder / patterns[0]).is_file()
        return has_first and all((folder / name).is_file() for name in weights_in(folder))

    snapshots = _cached_snapshots(model, revision)
    try:
        if snapshots:  # One attempt to reach the hub. A download would retry for half a minute.
            with suppress(errors.RemoteEntryNotFoundError):
                get_hf_file_metadata(hf_hub_url(model, patterns[0], revision=revision))
        folder = _download(model, patterns, revision, weights_in, on_progress)
        if is_whole(folder) or not any(map(is_whole, snapshots)):
            return folder
        raise OSError("it gave only a part of its latest commit")
    except StartupError:
        raise
    except Exception as error:  # The hub passes on whatever its HTTP libraries raise.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        if cached := next(filter(is_whole, snapshots), None):
            if not constants.HF_HUB_OFFLINE:
                message = "The hub failed: %s. Using the cached commit %s of %s."
                logger.warning(message, cause, cached.name[:8], model)
            return cached
        if isinstance(error, errors.GatedRepoError):
            problem = "is gated. Ask for access on its Hugging Face page, and run `hf auth login`."
        elif isinstance(error, errors.RevisionNotFoundError):
            problem = f"has no revision {revision!r}. Give one of its branches, tags or commits."
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            problem = (
                "is neither a folder nor a model on the Hugging Face hub. Check the name; for a "
                "private model, run `hf auth login`."
            )
        else:
            problem = (
                f"is not a folder, and could not be downloaded: {cause}. Check the name, the "
                "network and the disk, or give a local folder."
            )
        raise StartupError(f"{model} {problem}") from None


def _cached_snapshots(model: str, revision: str | None) -> list[Path]:
    """That revision's. By default the main branch's, and then the newest of no other branch."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    try:
        refs = {each: each.read_text() for each in cache.glob("refs/**/*") if each.is_file()}
        wanted = refs.get(cache / "refs" / (revision or "main"), revision)
        found = [
            each
            for each in cache.glob("snapshots/*")
            if each.name == wanted or not (revision or each.name in refs.values())
        ]
        return sorted(found, key=lambda x: (x.name == wanted, x.stat().st_mtime), reverse=True)
    except OSError:
        return []


def _download(
    model: str,
    patterns: list[str],
    revision: str | None,
    weights_in: Callable[[Path], list[str]],
    on_progress: Callable[[Progress], None],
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

    commit = revision
    with suppress(errors.RemoteEntryNotFoundError):  # The caller names what is missing.
        first = hf_hub_download(model, patterns[0], revision=revision, tqdm_class=Reporter)
        commit = Path(first).parent.name
    options: dict[str, Any] = {
        "revision": commit,
        "tqdm_class": Reporter,
        "ignore_patterns": _NESTED_FILES,
    }
    folder = Path(snapshot_download(model, allow_patterns=patterns, **options))
    if weights := weights_in(folder):
        snapshot_download(model, allow_patterns=[*patterns, *weights], **options)
    return folder
