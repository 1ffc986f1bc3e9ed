"""Typer's flags, from declared options."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from despina.errors import StartupError
from despina.protocol.options import Function, Option, keywords, public_options

_METAVARS = {bool: "", int: "N", float: "NUMBER", Path: "FILE"}


def metavar_of(option: Option) -> str:
    return option.metavar or _METAVARS.get(option.kind, "NAME")


def with_flags(*holders: type) -> Callable[[Function], Function]:
    """Gives a command a flag for each option that the holders declare, as its `**flags`."""
    return keywords(_parameter(each) for holder in holders for each in public_options(holder))


def _parameter(option: Option) -> tuple[str, Any, Any]:
    details = typer.Option(
        option.flag + f"/--no-{option.flag[2:]}" * (option.default is True),
        help=option.description + rf" [dim]\[default: {option.unset}]" * bool(option.unset),
        metavar=metavar_of(option),
        rich_help_panel=option.group,
    )
    if option.kind is tuple:
        return option.name, Annotated[list[str] | None, details], None
    return option.name, Annotated[option.kind | None, details], option.default


def given_flags(context: typer.Context, flags: dict[str, Any], holder: type) -> dict[str, Any]:
    """The holder's options that the command line gives. Raises `StartupError` for a bad value."""
    given = {}
    for option in public_options(holder):
        if (source := context.get_parameter_source(option.name)) and source.name != "DEFAULT":
            value = given[option.name] = option.kind(flags[option.name])
            if fault := option.fault(value, option.flag):
                raise StartupError(fault)
    return given
