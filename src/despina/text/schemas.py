"""Looking into JSON schemas, which come from clients and so may be malformed."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_VALUES = ("const", "enum", "default", "examples")
_MOST_BRANCHES = 256


def json_type(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "")


def referred(reference: Any, root: Mapping[str, Any]) -> Any:
    """What a "$ref" within the document points to, or None."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = {str(index): each for index, each in enumerate(found)}
        found = found.get(key) if isinstance(found, dict) else None
    return found


def types_of(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The types that a value may have. Empty if the schema does not say."""
    types: set[str] = set()
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):  # References may go in circles.
        match waiting.pop() if waiting else None:
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(map(str, names[:_MOST_BRANCHES]))
            case {"const": value}:
                types.add(json_type(value))
            case {"enum": list(values)}:
                types.update(map(json_type, values[:_MOST_BRANCHES]))
            case {"$ref": reference}:
                waiting.append(referred(reference, root))
            case {"anyOf": list(parts)} | {"oneOf": list(parts)} | {"allOf": list(parts)}:
                waiting += parts[:_MOST_BRANCHES]
        if not waiting:
            break
    return types


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and all within it. The caller may change each before the walk goes on."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _MAPS and isinstance(value, dict):
                yield from subschemas(list(value.values()))
            elif keyword not in _VALUES:
                yield from subschemas(value)
