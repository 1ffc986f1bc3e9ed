"""Writing rules in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from despina.text.grammars.json_schemas import styled

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


class Rules:
    """Each method gives an expression, and adds the rules that it refers to."""

    def __init__(self, token_ids: Mapping[str, int]) -> None:
        self._token_ids = token_ids
        longest_first = sorted(token_ids, key=len, reverse=True)
        self._tokens = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[object, str] = {}

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def name(self, key: object) -> tuple[str, bool]:
        """The name of the rule for `key`, and whether that is new, so that it needs `define`."""
        is_new = key not in self._names
        return self._names.setdefault(key, f"r{len(self._names)}"), is_new

    def define(self, name: str, body: str, options: str = "") -> None:
        self._lines.append(f"{name}{options}: {body}")

    def rule(self, body: str, options: str = "") -> str:
        name, is_new = self.name((body, options))
        if is_new:
            self.define(name, body, options)
        return name

    def terminal(self, body: str) -> str:
        name, is_new = self.name((body, "terminal"))
        if is_new:
            self.define(name.upper(), body)
        return name.upper()

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(styled(schema))}")

    def markup(self, *pieces: str) -> str:
        parts = filter(None, self._tokens.split("".join(pieces)))
        spelt = (f"<[{self._token_ids[x]}]>" if x in self._token_ids else literal(x) for x in parts)
        return " ".join(spelt) or '""'

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text that matches the regex, and then the marker's first occurrence."""
        plain, *rest = self._tokens.split(marker, maxsplit=1)
        lexeme = self.terminal(f"({text}) {literal(plain)}" if plain else text)
        return f"{lexeme} {self.markup(*rest)}" if rest else self.rule(lexeme, "[lazy]")
