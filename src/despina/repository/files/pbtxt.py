"""Reading config.pbtxt, and pointing at its lines."""

import re
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.system.diagnostics import Diagnostic

_MAX_SYNTAX_FAULTS = 20
_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|#.*""")
_PLACEHOLDER = re.compile(r"(?:(\w+)\s*:\s*\[?\s*)?(\$\{\w*\})")
_CONSTANT = re.compile(r"\b(type_(?:bool|string|[a-z]+\d+)|kind_[a-z]+)\b|\b(true|false)\b", re.I)


def parse(path: Path, text: str) -> tuple[ModelConfig | None, list[Diagnostic]]:
    """The config, if what could not be read was only lines that can be skipped; and the faults."""
    bare = _STRING_OR_COMMENT.sub(lambda found: " " * len(found[0]), text)
    faults = [
        Diagnostic(
            path,
            bare.count("\n", 0, found.start(2)) + 1,
            f"{found[2]} is not filled in. Write {f'the {found[1]}' if found[1] else 'a value'} "
            "there, or run fill_template.py.",
        )
        for found in _PLACEHOLDER.finditer(bare)
    ]
    if faults:
        return None, faults
    characters = list(text)
    for found in _CONSTANT.finditer(bare):  # The parser is strict about their letter case.
        characters[found.start() : found.end()] = found[1].upper() if found[1] else found[2].lower()
    lines = "".join(characters).split("\n")
    while len(faults) < _MAX_SYNTAX_FAULTS:
        try:
            return text_format.ParseLines(lines, ModelConfig()), faults
        except RecursionError:
            return None, [*faults, Diagnostic(path, None, "It is nested too deeply.")]
        except text_format.ParseError as error:
            number = error.GetLine()
            problem = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error)).replace("inference.", "")
            faults.append(
                Diagnostic(path, number, f"{problem.rstrip('.')[:200]}. Correct this line.")
            )
            skippable = "has no " in problem and number and _is_balanced(lines[number - 1])
            if not (number and skippable):
                break
            lines[number - 1] = ""
    return None, faults


def line_of(text: str, *words: str) -> int | None:
    """The line of the last word, when each is searched for after the one before."""
    text = _STRING_OR_COMMENT.sub(lambda found: "" if found[0][0] == "#" else found[0], text)
    at = None
    for word in words:
        if found := re.compile(rf"(?<![\w.]){re.escape(word)}(?!\w)").search(text, at or 0):
            at = found.end()
    return None if at is None else text.count("\n", 0, at) + 1


def _is_balanced(line: str) -> bool:
    return line.count("{") == line.count("}") == 0 and line.count("[") == line.count("]")
