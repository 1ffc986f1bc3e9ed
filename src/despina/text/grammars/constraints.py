"""The ways to ask for structured output."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from despina.errors import InvalidRequest
from despina.system.spelling import quoted

Kind = Literal["json_schema", "regex", "grammar", "choice"]  # "grammar": GBNF or Lark.

_GUIDED: dict[str, Kind] = {
    "json": "json_schema",
    "regex": "regex",
    "grammar": "grammar",
    "choice": "choice",
}
_FORMATS = "text, json_object, json_schema, json, regex or ebnf"


class Constraint(NamedTuple):
    kind: Kind
    text: str
    param: str  # The request's field that asked for it.
    strict: bool = False  # A schema that cannot be enforced in full is then refused.


def constraint(kind: Kind, given: Any, param: str) -> Constraint:
    if kind == "json_schema":
        given = _schema_text(given, param)
    elif kind == "choice":
        if not (given and isinstance(given, list) and all(isinstance(x, str) for x in given)):
            raise InvalidRequest("must be a list of strings, and not empty.", param=param)
        given = json.dumps(given)
    elif not isinstance(given, str):
        raise InvalidRequest(f"needs its {kind} as a string.", param=param)
    return Constraint(kind, given, param)


def any_json_object(param: str) -> Constraint:
    return constraint("json_schema", {"type": "object"}, param)


def _schema_text(given: Any, param: str) -> str:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
        if isinstance(schema, dict):
            return json.dumps(schema, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequest(
            f"has a schema that is not valid JSON: {error}.", param=param
        ) from None
    raise InvalidRequest('needs a JSON schema, such as {"type": "object"}.', param=param)


def requested(options: Mapping[str, Any]) -> Constraint | None:
    """The constraint in the options, under OpenAI's, `trtllm-serve`'s or vLLM's field names."""
    found = [
        constraint(kind, options[param], param)
        for name, kind in _GUIDED.items()
        if (param := f"guided_{name}") in options
    ]
    for name, given in options.get("structured_outputs", {}).items():
        if name in _GUIDED and given is not None:
            found.append(constraint(_GUIDED[name], given, "structured_outputs"))
        elif name == "json_object" and given:
            found.append(any_json_object("structured_outputs"))
        elif given:
            raise InvalidRequest(
                f"may hold json_object, {', '.join(_GUIDED)}; not {quoted(name)}.",
                param="structured_outputs",
            )
    if formatted := _of_format(options.get("response_format") or {"type": "text"}):
        found.append(formatted)
    if len(found) > 1:
        raise InvalidRequest(f"cannot be combined with {found[0].param}.", param=found[1].param)
    return found[0] if found else None


def _of_format(given: Mapping[str, Any]) -> Constraint | None:
    param = "response_format"
    match given.get("type"):
        case "text":
            return None
        case "json_object":
            return any_json_object(param)
        case "json_schema" if isinstance(named := given.get("json_schema"), dict):
            found = constraint("json_schema", named.get("schema", {}), param)
            return found._replace(strict=bool(named.get("strict")))
        case "json" | "json_schema":
            return constraint("json_schema", given.get("schema"), param)
        case "regex":
            return constraint("regex", given.get("regex"), param)
        case "ebnf":
            return constraint("grammar", given.get("ebnf"), param)
    raise InvalidRequest(f"needs a type of {_FORMATS}.", param=param)
