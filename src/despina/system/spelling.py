"""Quoting users' input in error messages, and suggesting corrections."""

import difflib
import reprlib
from collections.abc import Iterable

_QUOTER = reprlib.Repr()
_QUOTER.maxstring, _QUOTER.maxlevel = 100, 2


def quoted(value: object) -> str:
    """Escaped, and cut short if it is huge."""
    return _QUOTER.repr(value)


def did_you_mean(name: str, known: Iterable[str], likeness: float = 0.7) -> str:
    """A sentence to add to a message about a misspelt name, or nothing."""
    spellings = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(name[:100].lower(), spellings, n=1, cutoff=likeness)
    return f" Did you mean '{spellings[matches[0]]}'?" if matches else ""
