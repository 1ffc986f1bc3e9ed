"""The `despina` command. Each subcommand imports what it needs only when it runs."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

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


def _help_option(self: Any, ctx: Any) -> Any:
    if option := TyperCommand.get_help_option(self, ctx):
        option.metavar = ""  # Or Typer would show its type, though it takes no value.
    return option


class _Command(TyperCommand):
    get_help_option = _help_option


class _Group(TyperGroup):
    get_help_option = _help_option


_app = typer.Typer(
    cls=_Group,
    add_completion=False,
    rich_markup_mode="rich",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (serve, bench, init, check, slurm, shims):
    _app.command(cls=_Command, no_args_is_help=True)(_command)
for _drop_in in (tritonserver, trtllm_serve, trtllm_llmapi_launch):
    _app.command(context_settings=PASS_THROUGH, rich_help_panel="Drop-in commands")(_drop_in)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"despina {__version__}")
        raise typer.Exit


@_app.callback()
def _despina(
    _: Annotated[
        bool,
        typer.Option(
            "--version", metavar="", callback=_print_version, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """A fast LLM inference server that speaks OpenAI and Triton's KServe protocol."""


def main() -> None:
    _app(prog_name="despina")
