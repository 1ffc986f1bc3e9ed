"""`despina slurm`."""

from pathlib import Path
from typing import Annotated

import typer

from despina.cli.banner import fail
from despina.errors import StartupError


def slurm(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A cluster file.")],
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, help="Ranks on each node.", show_default="the file's, or 8")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu asks for no GPUs.")] = "auto",
) -> None:
    """Print an sbatch script that serves a cluster file, with its nodes and tasks counted."""
    from despina.cli import clusters
    from despina.cli.servables import engine_settings

    try:
        engine_settings({"device": device}, {})
        print(clusters.slurm_script(path, device, gpus_per_node))
    except StartupError as error:
        fail(str(error))
