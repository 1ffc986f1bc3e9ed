"""The layout of a repository: a folder for each model, with its config and its versions."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from despina.errors import StartupError

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_CONFIG = "config.pbtxt"


def model_folders(roots: Iterable[Path]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for root in roots:
        try:
            children = sorted(each for each in root.iterdir() if _is_model(each))
        except OSError as error:
            raise StartupError(f"The repository {root} cannot be read: {error.strerror}.") from None
        for child in children:
            if folders.setdefault(child.name, child) != child:
                raise StartupError(f"{folders[child.name]} and {child} share a name. Rename one.")
    return folders


def is_repository(path: Path) -> bool:
    try:
        return not (path / "config.json").is_file() and any(map(_is_model, path.iterdir()))
    except OSError:
        return False


def config_path(folder: Path) -> Path:
    return next(
        (each for each in folder.iterdir() if each.name.lower() == _CONFIG), folder / _CONFIG
    )


def versions_in(folder: Path) -> list[Path]:
    return [each for each in folder.iterdir() if _VERSION.fullmatch(each.name) and each.is_dir()]


def _is_model(folder: Path) -> bool:
    if folder.name.startswith((".", "__")) or not (folder.is_dir() and os.access(folder, os.R_OK)):
        return False
    return config_path(folder).exists() or bool(versions_in(folder))
