"""Reading the flags of the programs that despina stands in for."""

import argparse
from collections.abc import Iterable
from functools import cache
from typing import Any, NoReturn

from despina.cli.banner import say
from despina.cli.flags import metavar_of
from despina.errors import StartupError
from despina.protocol import options
from despina.protocol.settings import NO_SUCH_PARSER, is_unknown_parser
from despina.system.spelling import did_you_mean


class Parser(argparse.ArgumentParser):
    """Besides the flags that work, it has those that are ignored, warned about, or refused."""

    def __init__(self, prog: str, description: str, usage: str) -> None:
        super().__init__(prog, f"{prog} {usage}", description=description, allow_abbrev=False)
        self._objections: dict[str, tuple[str, bool]] = {}
        self._options: dict[str, options.Option] = {}
        self.group = cache(self.add_argument_group)  # By its heading in --help.

    def add_option(self, option: options.Option, flags: list[str], **details: Any) -> None:
        """The value goes by the option's own name, and `read` checks it."""
        if option.kind is tuple:
            details |= {"action": "append", "default": [], "metavar": metavar_of(option)}
        elif option.kind is not bool:
            details |= {"type": option.read, "metavar": metavar_of(option)}
        elif "action" not in details:
            details |= {"type": boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
        group = self.group(option.group)
        group.add_argument(*flags, dest=option.name, help=option.description, **details)
        self._options[" or ".join(flags)] = option

    def ignore(self, flags: Iterable[str]) -> None:
        for flag in flags:
            self.add_argument(flag, nargs="?", const="", dest=flag, help=argparse.SUPPRESS)

    def object_to(self, flags: Iterable[str], reason: str, *, fatal: bool) -> None:
        self.ignore(listed := list(flags))
        self._objections |= dict.fromkeys(listed, (reason, fatal))

    def read(self, arguments: list[str]) -> Any:
        given, unknown = self.parse_known_args(arguments)
        if unknown:
            flag = unknown[0].partition("=")[0]
            advice = did_you_mean(flag, self._option_string_actions)
            raise StartupError(
                f"{flag} is not known.{advice} `{self.prog} --help` lists the flags."
            )
        for flag, (reason, fatal) in self._objections.items():
            value = getattr(given, flag)
            if value is None or value.lower() in ("false", "off", "0"):
                continue
            if fatal:
                raise StartupError(f"{flag} is not supported: {reason}")
            say(f"Warning: {flag} is ignored: {reason}", "yellow")
        for flags, option in self._options.items():
            value = getattr(given, option.name)
            if is_unknown_parser(option, value):
                say(f"Warning: {flags} is ignored: {NO_SUCH_PARSER}", "yellow")
                setattr(given, option.name, None)
            elif value is not None and (fault := option.fault(value, flags)):
                raise StartupError(fault)
        return given

    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}. `{self.prog} --help` lists the flags.")


def boolean(text: str) -> bool:
    try:
        return options.boolean(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}") from None
