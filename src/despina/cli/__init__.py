"""The `despina` command. Each subcommand imports what it needs only when it runs."""

from typing import Annotated

import typer

from despina.cli import batch, serve
from despina.cli.bench import bench
from despina.cli.check import check
from despina.cli.command_classes import Command, Group, in_vllm_syntax
from despina.cli.compat import vllm_serve
from despina.cli.compat.commands import (
    PASS_THROUGH,
    shims,
    tritonserver,
    trtllm_llmapi_launch,
    trtllm_serve,
)
from despina.cli.fleet import dynamo
from despina.cli.fleet.slurm import slurm
from despina.cli.init import init
from despina.version import __version__

__all__ = ["main"]


_app = typer.Typer(
    cls=Group,
    add_completion=False,
    rich_markup_mode="rich",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_app.command(cls=in_vllm_syntax(*serve.HOLDERS), no_args_is_help=True)(serve.serve)
_app.command(cls=in_vllm_syntax(*batch.HOLDERS), no_args_is_help=True)(batch.batch)
_app.command(cls=in_vllm_syntax(*dynamo.HOLDERS), no_args_is_help=True)(dynamo.dynamo)
for _command in (bench, init, check, slurm, shims):
    _app.command(cls=Command, no_args_is_help=True)(_command)
for _drop_in in (tritonserver, trtllm_serve, trtllm_llmapi_launch):
    _app.command(context_settings=PASS_THROUGH, rich_help_panel="Drop-in commands")(_drop_in)
_vllm = typer.Typer(cls=Group, no_args_is_help=True, help="Stand in for `vllm serve`.")
_vllm.command(cls=in_vllm_syntax(*vllm_serve.HOLDERS), no_args_is_help=True)(vllm_serve.serve)
_app.add_typer(_vllm, name="vllm", rich_help_panel="Drop-in commands")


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
