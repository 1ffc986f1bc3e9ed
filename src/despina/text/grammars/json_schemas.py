"""As much of a JSON schema as llguidance can enforce."""

import copy
import json
import re
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits

from despina.errors import InvalidRequest
from despina.protocol.attachments import GRAMMAR_LIMITS
from despina.text.schemas import subschemas

# Free white space lets a model fill its budget with nothing else.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Some of their values are errors to llguidance even when it is lenient, such as a look-ahead.
_FRAGILE = {
    "pattern": str,
    "patternProperties": dict,
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], float),
    "multipleOf": float,
}
_IN_WARNINGS = re.compile(r'(?<=[\[ ]")\$?\w+(?="[,\]])|oneOf|(?<=Unknown )format|maxProperties')


class Shortfalls(NamedTuple):
    """Where a keyword that cannot be enforced is noted, or refused."""

    param: str
    owner: str
    strict: bool
    unenforced: set[str]

    def add(self, keyword: str) -> None:
        if self.strict:
            raise InvalidRequest(
                f"is strict, but {keyword} in {self.owner} cannot be enforced. Remove {keyword}, "
                "or set strict to false.",
                param=self.param,
            )
        self.unenforced.add(keyword)


def styled(schema: dict[str, Any]) -> dict[str, Any]:
    return {"x-guidance": _STYLE | {"lenient": True}} | schema


def enforceable(schema: dict[str, Any], shortfalls: Shortfalls) -> dict[str, Any]:
    """Raises `ValueError` if it is not valid."""
    schema = copy.deepcopy(schema)
    for each in subschemas(schema):
        if each.get("uniqueItems") is False:
            del each["uniqueItems"]
    fails, messages = _validate(schema)
    if fails:
        for each in subschemas(schema):
            _drop_fragile(each, shortfalls)
        fails, messages = _validate(schema)
    if fails:
        raise ValueError(messages[0])
    for message in messages:
        for keyword in _IN_WARNINGS.findall(message):
            shortfalls.add(keyword.replace("maxProperties", "minProperties or maxProperties"))
    return schema


def _drop_fragile(schema: dict[str, Any], shortfalls: Shortfalls) -> None:
    for keyword in [key for key, kind in _FRAGILE.items() if isinstance(schema.get(key), kind)]:
        is_map = keyword == "patternProperties"
        value = dict.fromkeys(schema[keyword], True) if is_map else schema[keyword]
        if _validate({keyword: value})[0]:
            shortfalls.add(keyword)
            del schema[keyword]
            if is_map:  # Or the keys that the patterns allowed would now be forbidden.
                schema.pop("additionalProperties", None)


def _validate(schema: dict[str, Any]) -> tuple[bool, list[str]]:
    grammar = json.dumps({"grammars": [{"json_schema": styled(schema)}]})
    return LLMatcher.validate_grammar_with_warnings(
        grammar, limits=LLParserLimits(**GRAMMAR_LIMITS)
    )
