"""Reading the files that people write by hand, and pointing at what is wrong in them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from despina.errors import StartupError

MAX_BYTES = 2**22


@dataclass(frozen=True)
class Diagnostic:
    path: Path
    line: int | None
    message: str
    fatal: bool = True  # Or else it is a setting that is ignored.
    quiet: bool = False  # An ignored one that changes no result, and needs no warning.

    def __str__(self) -> str:
        return f"{self.path}{f':{self.line}' if self.line else ''}: {self.message}"


def raise_faults(subject: str, diagnostics: Iterable[Diagnostic]) -> None:
    if faults := [*dict.fromkeys(str(each) for each in diagnostics if each.fatal)]:
        raise StartupError("\n  ".join([f"{subject} has faults:", *faults]))


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise OSError(0, f"it is over {MAX_BYTES} bytes")
    text = data.decode(json.detect_encoding(data), "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
