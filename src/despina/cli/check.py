"""`despina check`."""

from pathlib import Path
from typing import Annotated

import typer

from despina.cli.banner import fail
from despina.errors import StartupError
from despina.system.diagnostics import Diagnostic


def check(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A model repository, or a cluster file.")
    ],
) -> None:
    """Find the faults in a repository or cluster file, and what is ignored, without running it."""
    from despina.cli.fleet import clusters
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


def _counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'s' * (count != 1)}"
