"""Rewriting a command line in vLLM's syntax as plain `--flag=value` words, in despina's names.

That syntax has underscores for dashes, several values after one flag, `--flag.key value` for a
part of a JSON object, and `--config FILE` for more flags.
"""

import json
import re
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from despina.errors import StartupError
from despina.protocol import vllm_flags
from despina.protocol.options import Option, whole_number
from despina.protocol.settings import is_unknown_parser
from despina.system.diagnostics import raise_faults
from despina.system.spelling import did_you_mean, quoted

_FLAG = re.compile(r"--?[a-zA-Z]|--$")
_HELP = "-h", "--help"


@dataclass
class _Given:
    typed: str  # The flag as the user wrote it.
    values: list[str] = field(default_factory=list)
    is_off: bool = False  # A switch, after `--no-`.


class Arguments:
    """Raises `StartupError`. The command line overrides the file, and a later flag an earlier."""

    def __init__(self, words: Sequence[str], options: Iterable[Option]) -> None:
        self._options = {flag: each for each in options for flag in (each.flag, *each.vllm.split())}
        self._positional: list[str] = []
        self._on_line: dict[str, _Given] = {}  # By despina's flag, if it has one.
        self._in_file: dict[str, _Given] = {}
        self._read(deque(words))
        given = self._in_file | self._on_line
        self.typed = {flag: each.typed for flag, each in given.items()}
        self.ignored: list[str] = []
        model = given.pop("--model", _Given("")).values
        self.words = [word for each in given.items() for word in self._plain(*each)]
        self.words += ["--", *(self._positional or model)]

    def _read(self, words: deque[str]) -> None:
        while words:
            if not _FLAG.match(word := words.popleft()):
                self._positional.append(word)
            elif word == "--":
                self._positional += words
                return
            else:
                name, equals, value = word.partition("=")
                typed, *keys = name.split(".")
                values = [value] if equals else self._take_values(_dashed(typed), words)
                if typed == "--config":
                    self._read_file(values)
                else:
                    self._note(self._on_line, typed, keys, values)

    def _take_values(self, flag: str, words: deque[str]) -> list[str]:
        """Until the model has been named, a flag takes one word at most: the next may be it."""
        option = self._options.get(flag.replace("--no-", "--", 1))
        if flag in _HELP or (option and option.kind is bool):
            return []
        values = [words.popleft()] if option and words and flag != "--hf-token" else []
        has_model = self._positional or "--model" in self._on_line | self._in_file
        most = len(words) + 1 if has_model else 0 if vllm_flags.is_switch(flag) else 1
        while words and len(values) < most and not _FLAG.match(words[0]):
            values.append(words.popleft())
        return values

    def _read_file(self, paths: list[str]) -> None:
        from despina.cluster.config.tables import read_table

        if len(paths) != 1:
            raise StartupError("--config takes one YAML file.")
        table = read_table(Path(paths[0]).expanduser())
        raise_faults(paths[0], table.diagnostics)
        for key in table.unread():
            (name, *keys), value = key.split("."), table.take(key)
            if isinstance(value, bool) and not keys:
                self._note(self._in_file, f"--{name}" if value else f"--no-{name}", [], [])
            elif listed := value if isinstance(value, list) and not keys else [value]:
                texts = [x if isinstance(x, str) else json.dumps(x, default=str) for x in listed]
                self._note(self._in_file, f"--{name}", keys, texts)

    def _note(
        self, given: dict[str, _Given], typed: str, keys: list[str], values: list[str]
    ) -> None:
        flag = _dashed(typed)
        if is_off := flag.startswith("--no-"):
            flag = flag.replace("no-", "", 1)
        if option := self._options.get(flag):
            flag = option.flag
        earlier = given[flag].values if flag in given else []
        if keys and option and option.kind is dict and len(values) == 1:
            values = [_with_key(typed, earlier, keys, values[0])]
        elif keys and option:
            raise StartupError(f"{typed}.{keys[0]} is not valid: give {typed} one whole value.")
        elif flag == "--lora-modules":
            values = earlier + values
        given[flag] = _Given(typed, values, is_off)

    def _plain(self, flag: str, given: _Given) -> list[str]:
        if flag in _HELP:
            return [flag]
        if not (option := self._options.get(flag)):
            return self._set_aside(flag, given)
        if option.kind is bool and not given.values:
            return [f"--no-{flag[2:]}"] * option.default if given.is_off else [flag]
        if given.is_off or option.kind is bool:
            raise StartupError(f"{given.typed} takes {'no' if given.values else 'a'} value.")
        if option.kind is tuple and given.values:
            return [f"{flag}={item}" for text in given.values for item in _items(text)]
        if flag == "--hf-token" and not given.values:  # That asks for the stored token.
            return []
        if len(given.values) != 1:
            raise StartupError(f"{given.typed} takes one value, not {len(given.values)}.")
        if is_unknown_parser(option, given.values[0]):
            self.ignored.append(f"{given.typed} {given.values[0]}")
            return []
        return [f"{flag}={given.values[0]}"]

    def _set_aside(self, flag: str, given: _Given) -> list[str]:
        if reason := vllm_flags.why_refused(flag, given.values):
            if not given.is_off:
                raise StartupError(f"{given.typed} is not supported: {reason}")
        elif vllm_flags.is_harmless(flag):
            self.ignored.append(given.typed)
        else:
            advice = did_you_mean(flag, self._options)
            raise StartupError(
                f"{quoted(given.typed)} is not known.{advice} --help lists the flags."
            )
        return []


def _dashed(flag: str) -> str:
    return flag.replace("_", "-")


def _with_key(flag: str, earlier: list[str], keys: list[str], text: str) -> str:
    """The JSON object so far, with one more value. A key that ends in + adds to a list."""
    try:
        whole = part = json.loads(earlier[0]) if earlier else {}
        for key in keys[:-1]:
            part = part.setdefault(key, {})
        if keys[-1].endswith("+"):
            part.setdefault(keys[-1][:-1], []).extend(text.split(","))
        else:
            part[keys[-1]] = _json_value(text)
    except (ValueError, TypeError, AttributeError, RecursionError):
        name = ".".join([flag, *keys])
        raise StartupError(f"{name} does not fit the earlier {flag}. Give it one object.") from None
    return json.dumps(whole)


def _json_value(text: str) -> Any:
    for read in (json.loads, whole_number):
        with suppress(ValueError, RecursionError):
            return read(text)
    return text


def _items(text: str) -> list[str]:
    """vLLM takes some lists in JSON, and an adapter as {"name": ..., "path": ...}."""
    match _json_value(text):
        case {"name": name, "path": path}:
            return [f"{name}={path}"]
        case list(items):
            return [
                x
                for each in items
                for x in _items(each if isinstance(each, str) else json.dumps(each))
            ]
    return [text]
