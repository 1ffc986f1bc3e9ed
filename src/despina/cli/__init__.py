"""The `despina` command. Each subcommand imports what it needs only when it runs."""

from typing import Annotated

import typer

from despina.cli.bench import bench
from despina.cli.check import check
from despina.cli.compat.commands import (
    PASS_THROUGH,
    shims,
    tritonserver,
    trtllm_llmapi_launch,
    trtllm_serve,
)
from despina.cli.init import init
from despina.cli.serve import serve
from despina.cli.slurm import slurm
from despina.version import __version__

__all__ = ["main"]

_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (serve, bench, init, check, slurm, shims):
    _app.command(no_args_is_help=True)(_command)
for _drop_in in (tritonserver, trtllm_serve, trtllm_llmapi_launch):
    _app.command(context_settings=PASS_THROUGH)(_drop_in)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"despina {__version__}")
        raise typer.Exit


@_app.callback()
def _despina(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Show the version and exit."),
    ] = False,
) -> None:
    """A fast LLM inference server that speaks OpenAI and Triton's KServe protocol."""


def main() -> None:
    _app(prog_name="despina")
