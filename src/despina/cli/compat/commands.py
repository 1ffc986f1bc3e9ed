"""The commands that stand in for NVIDIA's programs, and the shims that give them those names."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from despina.cli.banner import fail
from despina.errors import StartupError

# Their flags are read elsewhere, and so is --help.
PASS_THROUGH = {
    "allow_interspersed_args": False,
    "allow_extra_args": True,
    "ignore_unknown_options": True,
    "help_option_names": [],
}
_PROGRAMS = "tritonserver", "trtllm-serve", "trtllm-llmapi-launch"
_MARK = "# Written by `despina shims`."


def tritonserver(context: typer.Context) -> None:
    """Serve a model repository, with Triton's flags."""
    from despina.cli.compat.tritonserver import read_settings
    from despina.cli.lifecycle import run

    run(lambda: read_settings(context.args))


def trtllm_serve(context: typer.Context) -> None:
    """Serve a checkpoint or a cluster, with trtllm-serve's commands and flags."""
    from despina.cli.compat.trtllm_serve import read_settings
    from despina.cli.lifecycle import run

    run(lambda: read_settings(context.args))


def trtllm_llmapi_launch(context: typer.Context) -> None:
    """Under srun or mpirun: run a command on the first task, with the others as its ranks."""
    from despina.cli.tasks import run_on_first_task

    try:
        run_on_first_task(context.args)
    except StartupError as error:
        fail(str(error))


def shims(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder to put on PATH.")],
) -> None:
    """Write executables with the names of NVIDIA's programs, so that existing scripts work."""
    try:
        for path in (folder / name for name in _PROGRAMS):
            if (path.exists() or path.is_symlink()) and not _is_shim(path):
                fail(f"{path} exists, and is not despina's. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for name in _PROGRAMS:
            command = f'exec {shlex.quote(sys.executable)} -P -m despina {name} "$@"'
            (folder / name).write_text(f"#!/bin/sh\n{_MARK}\n{command}\n")
            (folder / name).chmod(0o755)
    except OSError as error:
        fail(f"{folder} cannot be written: {error.strerror}.")
    print(f"Wrote {', '.join(_PROGRAMS)}. To use them:\n")
    print(f'  export PATH={shlex.quote(str(folder.absolute()))}:"$PATH"')


def _is_shim(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK.encode() in file.read(64)
