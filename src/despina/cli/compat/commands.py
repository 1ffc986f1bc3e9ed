"""The commands that stand in for NVIDIA's programs, and the shims for all drop-in commands."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from despina.cli.banner import fail, say
from despina.errors import StartupError

# Their flags are read elsewhere, and so is --help.
PASS_THROUGH = {
    "allow_interspersed_args": False,
    "allow_extra_args": True,
    "ignore_unknown_options": True,
    "help_option_names": [],
}
_PROGRAMS = "tritonserver", "trtllm-serve", "trtllm-llmapi-launch", "vllm"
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
    from despina.cli.fleet.tasks import run_on_first_task

    try:
        run_on_first_task(context.args)
    except StartupError as error:
        fail(str(error))


def shims(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder to put on PATH.")],
) -> None:
    """Write executables with the names of the drop-in commands, so that existing scripts work."""
    try:
        taken = [name for name in _PROGRAMS if _is_foreign(folder / name)]
        if taken == ["vllm"]:  # The folder may be an environment's, with vLLM installed.
            say(f"Warning: {folder / 'vllm'} is not despina's, and is left as it is.", "yellow")
        elif taken:
            fail(f"{folder / taken[0]} exists, and is not despina's. Choose another folder.")
        names = [name for name in _PROGRAMS if name not in taken]
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            command = f'exec {shlex.quote(sys.executable)} -P -m despina {name} "$@"'
            (folder / name).write_text(f"#!/bin/sh\n{_MARK}\n{command}\n")
            (folder / name).chmod(0o755)
    except OSError as error:
        fail(f"{folder} cannot be written: {error.strerror}.")
    print(f"Wrote {', '.join(names)}. To use them:\n")
    print(f'  export PATH={shlex.quote(str(folder.absolute()))}:"$PATH"')


def _is_foreign(path: Path) -> bool:
    if not path.exists():
        return path.is_symlink()
    with path.open("rb") as file:
        return _MARK.encode() not in file.read(64)
