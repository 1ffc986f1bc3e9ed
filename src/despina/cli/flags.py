"""Typer's flags, from declared options."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from despina.errors import StartupError
from despina.protocol.options import Function, Option, keywords, options_of

TYPED_FLAGS = "despina.typed_flags"  # In a context's `meta`: the user's spelling of each flag.

_METAVARS = {bool: "", int: "N", float: "NUMBER", Path: "FILE", dict: "JSON"}


def metavar_of(option: Option) -> str:
    return option.metavar or _METAVARS.get(option.kind, "NAME")


def flag_options(*holders: type) -> list[Option]:
    return [x for holder in holders for x in options_of(holder).values() if x.public or x.vllm]


def flag_help(option: Option) -> str:
    others = [flag for flag in option.vllm.split() if flag != option.flag]
    return option.description + f" Also {', '.join(others)}." * bool(others)


def with_flags(*holders: type, **defaults: Any) -> Callable[[Function], Function]:
    """Gives a command a flag for each option that the holders declare, as its `**flags`.

    `defaults` are shown in the place of the declared ones. The command applies them.
    """
    return keywords(
        _parameter(replace(each, default=defaults.get(each.name, each.default)))
        for each in flag_options(*holders)
    )


def _parameter(option: Option) -> tuple[str, Any, Any]:
    details = typer.Option(
        option.flag + f"/--no-{option.flag[2:]}" * (option.default is True),
        help=flag_help(option) + rf" [dim]\[default: {option.unset}]" * bool(option.unset),
        metavar=metavar_of(option),
        rich_help_panel=option.group,
    )
    if option.kind is tuple:
        return option.name, Annotated[list[str] | None, details], None
    kind = bool if option.kind is bool else str  # `given_flags` reads the text.
    return option.name, Annotated[kind | None, details], option.default


def given_flags(context: typer.Context, flags: dict[str, Any], holder: type) -> dict[str, Any]:
    """The holder's options that the command line gives. Raises `StartupError` for a bad value."""
    given, typed = {}, context.meta.get(TYPED_FLAGS, {})
    for option in flag_options(holder):
        if (source := context.get_parameter_source(option.name)) and source.name != "DEFAULT":
            value = flags[option.name]
            value = given[option.name] = (
                tuple(value) if option.kind is tuple else option.read(value)
            )
            if fault := option.fault(value, typed.get(option.flag, option.flag)):
                raise StartupError(fault)
    return given
