"""A JSON schema as rules for arguments that a model writes in a syntax other than JSON."""

import json
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from despina.text.chat.formats import Markup, Quoted, Tags, visible, write_quoted
from despina.text.grammars.json_schemas import Shortfalls
from despina.text.grammars.lark import ANY_TEXT, Rules, literal, one_of
from despina.text.schemas import json_type, referred

Schema = dict[str, Any]

_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions"}
_KEY = r'/[^<>"{}\[\],:\s]+/'
_DATE = (
    r"(?:[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    r"|(?:0[13578]|1[02])-31)|(?:2000|[0-9]{2}(?:0[48]|[2468][048]|[13579][26]))-02-29)"
)
_CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"
_HOST = r"[a-zA-Z0-9]+(?:[.-][a-zA-Z0-9]+)*"
_BYTE = r"(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[a-zA-Z0-9_+-]+(?:\.[a-zA-Z0-9_+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "uri": r"[a-z][a-z0-9+.-]*:[a-zA-Z0-9._~:/?#@!$&'()*+,;=%-]+",
    "uuid": r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class Arguments:
    """For one tool, whose schema llguidance has found valid."""

    def __init__(
        self, rules: Rules, syntax: Tags | Quoted, root: Schema, shortfalls: Shortfalls
    ) -> None:
        self._rules, self._syntax, self._root, self._shortfalls = rules, syntax, root, shortfalls

    def expression(self) -> str:
        objects = [each for each in self._branches(self._root) if each["type"] == "object"]
        if not objects:
            raise ValueError("it must describe an object")
        return one_of(map(self._object, objects))

    def _branches(self, schema: Any) -> Iterator[Schema]:
        """The schema as alternatives that each have one type, and no choice or reference."""
        if schema is False:
            return
        rest: Schema = dict(schema) if isinstance(schema, dict) else {}
        if "$ref" in rest:
            target = referred(rest.pop("$ref"), self._root)
            yield from self._combined(rest, target, "$ref")
        elif parts := rest.pop("allOf", None):
            yield from self._combined(rest | {"allOf": parts[1:]}, parts[0], "allOf")
        elif options := rest.pop("anyOf", None) or rest.pop("oneOf", None):
            for option in options:
                yield from self._combined(rest, option, "anyOf")
        elif "const" in rest or "enum" in rest:
            values = [rest["const"]] if "const" in rest else rest["enum"]
            yield from ({"type": json_type(each), "const": each} for each in values)
        else:
            yield from (rest | {"type": each} for each in _declared_types(rest))

    def _combined(self, outer: Schema, inner: Any, keyword: str) -> Iterator[Schema]:
        types = _declared_types(outer)
        for branch in self._branches(inner):
            if branch["type"] == "number" and "number" not in types:
                branch["type"] = "integer"
            if branch["type"] not in types + ["integer"] * ("number" in types):
                continue
            merged = outer | branch
            for key in (outer.keys() & branch.keys()) - _ANNOTATIONS - {"type"}:
                if key == "required":
                    merged[key] = outer[key] + branch[key]
                elif key == "properties" and outer[key].keys().isdisjoint(branch[key]):
                    merged[key] = outer[key] | branch[key]
                elif outer[key] != branch[key]:
                    self._shortfalls.add(keyword)
            yield from self._branches(merged)

    def _object(self, schema: Schema) -> str:
        self._cannot_enforce(schema, "patternProperties", "minProperties", "maxProperties")
        rules, is_quoted = self._rules, isinstance(self._syntax, Quoted)
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        properties = properties | {key: others for key in required if key not in properties}
        # Gemma's template sorts the keys, so the model has learnt to as well.
        keys = sorted(properties, key=str.lower) if is_quoted else list(properties)
        comma = '","' if is_quoted else ""
        first = later = '""'  # The members from one key on, without and with one before them.
        if not keys and (member := self._member(_KEY, others)):
            first = f"({member} ({comma} {member})*)?"
        for key in reversed(keys):
            if member := self._member(literal(key), properties[key]):
                is_optional = key not in required
                first = rules.rule(f"{member} {later}" + f" | {first}" * is_optional)
                later = rules.rule(f"({comma} {member}){'?' * is_optional} {later}")
        if is_quoted:
            return f'"{{" {first} "}}"'
        return first if keys else one_of([first, r'"\n"'])  # DeepSeek leaves an empty line.

    def _member(self, key: str, schema: Any) -> str:
        """Empty if no value would fit."""
        if not (branches := list(self._branches(schema))):
            return ""
        if isinstance(tags := self._syntax, Quoted):
            return self._rules.rule(f'{key} ":" {self._quoted(schema, tags.quote)}')
        values = one_of(self._tagged(each, tags) for each in branches)
        return self._rules.rule(f"{self._rules.markup(*tags.before_key)} {key} {values}")

    def _tagged(self, schema: Schema, tags: Tags) -> str:
        markup = self._rules.markup
        if schema["type"] == "string":
            return f"{markup(*tags.before_string)} {self._string(schema, tags.after_value)}"
        value = self._json(schema)
        if schema["type"] == "boolean" and "const" not in schema:
            value = one_of([value, '"True"', '"False"'])  # As Qwen's templates write them.
        return f"{markup(*tags.before_json)} {value} {markup(*tags.after_value)}"

    def _quoted(self, schema: Any, quote: str) -> str:
        # References make schemas recursive, so the rule has its name before its body.
        name, is_new = self._rules.name((self._shortfalls.owner, json.dumps(schema)))
        if is_new:
            choices = [self._quoted_branch(each, quote) for each in self._branches(schema)]
            self._rules.define(name, one_of(choices))
        return name

    def _quoted_branch(self, schema: Schema, quote: str) -> str:
        match schema:
            case {"const": value}:
                return self._rules.markup(write_quoted(value, quote))
            case {"type": "string"}:
                return f"{self._rules.markup(quote)} {self._string(schema, (quote,))}"
            case {"type": "object"}:
                return self._object(schema)
            case {"type": "array"}:
                return self._array(schema, quote)
        return self._json(schema)

    def _array(self, schema: Schema, quote: str) -> str:
        if "prefixItems" in schema or isinstance(schema.get("items"), list):
            self._shortfalls.add("prefixItems")
            schema = schema | {"items": True}
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0 or schema.get("items") is False:
            return '"[" "]"'
        item = self._quoted(schema.get("items", True), quote)
        count = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
        items = f'{item} ("," {item}){{{count}}}' if most != 1 else item
        return f'"[" ({items}){"?" * (not least)} "]"'

    def _string(self, schema: Schema, after: Markup) -> str:
        """Its bare text, and the markup after it."""
        rules, closing = self._rules, visible(after)[0]
        space, _, rest = "".join(after).partition(closing)
        if "const" in schema:
            return f"{literal(schema['const'])} {rules.markup(*after)}"
        if not (conditions := list(self._conditions(schema))):
            return f"{rules.until(closing)} {rules.markup(rest)}"
        # The parser would end the value at a closing tag that a condition took for text.
        conditions.append(f"~({ANY_TEXT} {literal(closing)} {ANY_TEXT})")
        return f"{rules.until(space + closing, ' & '.join(conditions))} {rules.markup(rest)}"

    def _conditions(self, schema: Schema) -> Iterator[str]:
        if "minLength" in schema or "maxLength" in schema:
            most = int(schema["maxLength"]) if "maxLength" in schema else ""
            yield f"/(?s:.){{{int(schema.get('minLength', 0))},{most}}}/"
        if schema.get("format") in _FORMATS:
            yield f"/{regex_to_lark(_FORMATS[schema['format']])}/"
        else:
            self._cannot_enforce(schema, "format")
        if pattern := schema.get("pattern"):
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") else "(?s:.*)"
            regex = f"/{before}(?:{regex_to_lark(pattern, 'dw')}){after}/"
            if LLMatcher.validate_grammar(f"start: {regex}"):
                self._shortfalls.add("pattern")
            else:
                yield regex

    def _json(self, schema: Schema) -> str:
        if '"$ref"' not in (text := json.dumps(schema)):
            return self._rules.json(schema)
        # It becomes a document of its own, which holds the one that its references point into.
        text = f"[{text}, {json.dumps(self._root)}]".replace('"$ref": "#', '"$ref": "#/$defs/root')
        moved, root = json.loads(text)
        return self._rules.json(moved | {"$defs": {"root": root}})

    def _cannot_enforce(self, schema: Schema, *keywords: str) -> None:
        for keyword in filter(schema.__contains__, keywords):
            self._shortfalls.add(keyword)


def _declared_types(schema: Schema) -> list[str]:
    types = schema.get("type", _TYPES)
    return [types] if isinstance(types, str) else list(types)
