"""Reading the flags of the programs that despina stands in for."""

import argparse
from collections.abc import Iterable
from typing import Any, NoReturn

from despina.cli.banner import say
from despina.errors import StartupError
from despina.system.spelling import did_you_mean


class Parser(argparse.ArgumentParser):
    """Besides the flags that work, it has those that are ignored, warned about, or refused."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)
        self._objections: dict[str, tuple[str, bool]] = {}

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
        return given

    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}. `{self.prog} --help` lists the flags.")


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "on", "1", "false", "off", "0"):
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower() in ("true", "on", "1")
