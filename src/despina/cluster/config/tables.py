"""Reading a YAML file as flat keys with their line numbers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from despina.protocol.settings import SETTINGS
from despina.system.diagnostics import Diagnostic, read_text

_MAX_KEYS = 10000  # Aliases could make a small file hold billions.
_MAX_DEPTH = 8
_LEADING_SPACE = re.compile(r"^[ \t]+", re.M)
_OBJECTS = {name for name, each in SETTINGS.items() if each.kind is dict}


class Entry(NamedTuple):
    value: Any
    line: int


@dataclass
class Table:
    """Nested keys are joined by dots, in lower case. An empty value is `None`.

    A setting that takes a JSON object keeps its mapping whole.
    """

    path: Path
    entries: dict[str, Entry] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def take(self, key: str, default: Any = None) -> Any:
        """Its line is still known afterwards."""
        entry = self.entries.get(key)
        if entry is None or entry.value is None:
            return default
        self.entries[key] = entry._replace(value=None)
        return entry.value

    def take_section(self, name: str) -> "Table":
        """Its diagnostics go to this table's."""
        inside = [key for key in self.entries if key.startswith(f"{name}.")]
        entries = {key.removeprefix(f"{name}."): self.entries.pop(key) for key in inside}
        return Table(self.path, entries, self.diagnostics)

    def unread(self) -> list[str]:
        return [key for key, entry in self.entries.items() if entry.value is not None]

    def fault(self, key: str, message: str) -> None:
        self.diagnostics.append(Diagnostic(self.path, self._line(key), message))

    def ignore(self, key: str, message: str, *, quiet: bool = False) -> None:
        self.diagnostics.append(Diagnostic(self.path, self._line(key), message, False, quiet))

    def _line(self, key: str) -> int | None:
        return self.entries[key].line if key in self.entries else None


def read_table(path: Path) -> Table:
    """Faults are recorded, not raised."""
    table, has_tabs = Table(path), False
    try:
        has_tabs = "\t" in (text := read_text(path))
        text = _LEADING_SPACE.sub(lambda found: found[0].expandtabs(4), text)
        loader = yaml.SafeLoader(text.replace("\t", " ").replace("\xa0", " "))
        if isinstance(root := loader.get_single_node(), yaml.MappingNode):
            for key, entry in _flattened(loader, root, ""):
                table.entries[key] = entry
                if len(table.entries) > _MAX_KEYS:
                    raise RecursionError
        elif root is not None:
            table.fault("", "It must hold keys with their values, such as `model: NAME`.")
    except OSError as error:
        table.fault("", f"It cannot be read: {error.strerror}.")
    except RecursionError:
        table.fault("", f"It has over {_MAX_KEYS} keys or {_MAX_DEPTH} levels. Remove some.")
    except (yaml.YAMLError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        message = f"This is not valid YAML: {str(problem).splitlines()[0]}. Correct it."
        message += " A leading tab counts as four spaces." * has_tabs
        table.diagnostics.append(Diagnostic(path, mark.line + 1 if mark else None, message))
    return table


def _flattened(
    loader: yaml.SafeLoader, node: yaml.MappingNode, prefix: str
) -> Iterator[tuple[str, Entry]]:
    if prefix.count(".") > _MAX_DEPTH:
        raise RecursionError
    seen = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.value.lower() in seen:
            problem = "a key is given twice" if isinstance(key, yaml.ScalarNode) else "a bad key"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        seen.add(key.value.lower())
    loader.flatten_mapping(node)  # Of `<<`. Keys of its own come last, and win.
    node.value = list({key.value.lower(): (key, value) for key, value in node.value}.values())
    for key, value in node.value:
        name, line = prefix + key.value.lower(), key.start_mark.line + 1
        if isinstance(value, yaml.MappingNode) and key.value.replace("-", "_") not in _OBJECTS:
            yield name, Entry(None, line)
            yield from _flattened(loader, value, f"{name}.")
        else:
            yield name, Entry(loader.construct_object(value, deep=True), line)
