"""What the process that checks a grammar is told, and what it answers."""

from typing import Self

import msgspec

from despina.text.chat.formats import ReplyFormat
from despina.text.grammars.constraints import Constraint


class CompileRequest(msgspec.Struct):
    answer: Constraint | None
    reply: ReplyFormat | None
    token_ids: dict[str, int]  # Of the markup that is a token, which no regex can match.


class CompileResult(msgspec.Struct):
    grammar: str = ""
    unenforced: list[str] = []  # Keywords of the schemas.
    problem: str = ""  # As `InvalidRequest` takes them.
    param: str | None = None

    @classmethod
    def invalid(cls, cause: str) -> Self:
        cause = " ".join(cause.split())[:500].rstrip(".")
        return cls(problem=f"is not a valid grammar: {cause}. Correct it.")
