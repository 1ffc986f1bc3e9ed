"""How Typer's commands read their arguments."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

from despina.cli.banner import fail, say
from despina.cli.compat.vllm_arguments import Arguments
from despina.cli.flags import TYPED_FLAGS, flag_options
from despina.errors import StartupError


def _help_option(self: Any, ctx: Any) -> Any:
    if option := TyperCommand.get_help_option(self, ctx):
        option.metavar = ""  # Or Typer would show its type, though it takes no value.
    return option


class Command(TyperCommand):
    get_help_option = _help_option


class Group(TyperGroup):
    get_help_option = _help_option


def in_vllm_syntax(*holders: type) -> type[Command]:
    """For a command that takes a model and the holders' flags."""

    class Rewriting(Command):
        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            try:
                arguments = Arguments(args, flag_options(*holders))
            except StartupError as error:
                fail(str(error), status=2)  # As for the usage errors that Typer finds.
            if ignored := ", ".join(arguments.ignored):
                say(f"Warning: these flags have no effect here: {ignored}.", "yellow")
            ctx.meta[TYPED_FLAGS] = arguments.typed
            return super().parse_args(ctx, args and arguments.words)

    return Rewriting
