"""The commands that come before serving: `despina check`, `init` and `slurm`."""

import json
import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

from despina.cli.banner import fail
from despina.errors import StartupError
from despina.system.diagnostics import Diagnostic

_TEMPLATE = Path(__file__).with_name("template")


def check(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A model repository, or a cluster file.")
    ],
) -> None:
    """Find the faults in a repository or cluster file, and what is ignored, without running it."""
    from despina.cli import clusters
    from despina.cluster.config.file import is_cluster_file

    if is_cluster_file(path):
        (plan, diagnostics), subject = clusters.check(path), "1 cluster file"
        print(*plan, sep="\n", end="\n\n" * bool(plan))
    else:
        subject, diagnostics = _check_repository(path)
    diagnostics = sorted(dict.fromkeys(diagnostics), key=lambda each: (each.path, each.line or 0))
    faults = [each for each in diagnostics if each.fatal]
    for title, listed in ("Ignored:", [f for f in diagnostics if not f.fatal]), ("Faults:", faults):
        if listed:
            print(title, *listed, sep="\n  ", end="\n\n")
    print(f"{subject}, {_counted(len(faults), 'fault')}.")
    raise typer.Exit(bool(faults))


def _check_repository(path: Path) -> tuple[str, list[Diagnostic]]:
    from despina.repository.files.checking import check_sources
    from despina.repository.files.folders import model_folders
    from despina.repository.files.sources import read_source

    try:
        folders = model_folders([path])
    except StartupError as error:
        fail(str(error))
    if not folders or (path / "config.pbtxt").exists():
        fail(f"{path} is no repository. Give the folder that holds each model's own folder.")
    sources = {name: read_source(folder) for name, folder in folders.items()}
    check_sources(sources, folders)
    diagnostics = [each for source in sources.values() for each in source.diagnostics]
    return _counted(len(sources), "model"), diagnostics


def slurm(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A cluster file.")],
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, help="Ranks on each node.", show_default="the file's, or 8")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu asks for no GPUs.")] = "auto",
) -> None:
    """Print an sbatch script that serves a cluster file, with its nodes and tasks counted."""
    from despina.cli import clusters
    from despina.cli.targets import engine_settings

    try:
        engine_settings({"device": device}, {})
        print(clusters.slurm_script(path, device, gpus_per_node))
    except StartupError as error:
        fail(str(error))


def init(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A checkpoint's folder or hub name.")
    ],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Write a short model repository to edit: an ensemble around the LLM, and a BLS example."""
    from despina.models.weights.checkpoint import config_of

    try:
        if folder.exists() and any(folder.iterdir()):
            fail(f"{folder} is not empty. Choose a new folder.")
        config_of(model)
        if (local := Path(model).expanduser()).exists():
            model = str(local.absolute())
        shutil.copytree(_TEMPLATE, folder, ignore=shutil.ignore_patterns("__*"), dirs_exist_ok=True)
        for path in folder.glob("*/config.pbtxt"):
            quoted = json.dumps(model, ensure_ascii=False)
            path.write_text(path.read_text().replace('"${checkpoint}"', quoted), "utf-8")
    except StartupError as error:
        fail(str(error))
    except OSError as error:
        fail(f"{folder} cannot be written: {error.strerror}.")
    body = json.dumps({"text_input": "The capital of France is", "max_tokens": 16, "stream": True})
    print(f"Wrote {folder}. Serve it, and try it:\n\n  despina serve {shlex.quote(str(folder))}")
    print(f"  curl localhost:8000/v2/models/ensemble/generate_stream \\\n    -d '{body}'")


def _counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'s' * (count != 1)}"
