"""`despina slurm`."""

from pathlib import Path
from typing import Annotated

import typer

from despina.cli.banner import fail
from despina.errors import StartupError
from despina.protocol.settings import check_settings


def slurm(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A cluster file.")],
    gpus_per_node: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Ranks on each node. By default, the file's number or 8."
        ),
    ] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="cpu asks for no GPUs.")] = "auto",
) -> None:
    """Print an sbatch script that serves a cluster file, with its nodes and tasks counted."""
    from despina.cli.fleet import clusters

    try:
        check_settings({"device": device}, {"device": "--device"})
        print(clusters.slurm_script(path, device, gpus_per_node))
    except StartupError as error:
        fail(str(error))
