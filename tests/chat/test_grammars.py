"""Whatever a grammar lets a model write, the parser reads as calls that fit their schemas."""

import json
import random

import jsonschema
import numpy as np
import pytest
from chats import MARKUP_TOKENS, byte_backend, function, parsed
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from despina.protocol.attachments import GRAMMAR_LIMITS
from despina.text.chat import formats
from despina.text.chat.formats import ReplyFormat, write_calls
from despina.text.chat.tools import Tools
from despina.text.grammars import constraint
from despina.text.grammars.check import compile_grammar
from despina.text.grammars.messages import CompileRequest

ALL_FORMATS = [*dict.fromkeys(x for family in formats.CALL_FORMATS.values() for x in family)]
SYNTAXES = [formats.HERMES, formats.QWEN_XML, formats.GEMMA4, formats.DEEPSEEK_V32]
WORD = {"type": "string", "minLength": 1, "maxLength": 4}
SMALL = {"type": "integer", "minimum": -5, "maximum": 90}
RICH = function(
    "get",
    strict=True,
    required=["word", "tree"],
    word=WORD,
    n=SMALL,
    pick={"enum": ["a", 3, None]},
    maybe={"anyOf": [{"type": "string", "pattern": "^[a-c]{2}$|^x$"}, {"type": "null"}]},
    host={"type": "string", "format": "ipv4"},
    tree={"$ref": "#/$defs/tree"},
)
RICH["function"]["parameters"]["$defs"] = {
    "tree": {
        "type": "object",
        "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}},
        "additionalProperties": False,
    }
}
OFFERED = [RICH, function("get_time", strict=True)]


class Grammar:
    def __init__(self, calls, tokens=MARKUP_TOKENS, answer=None, opening="free", **options):
        reasoning = formats.HARMONY_ANALYSIS if calls is formats.HARMONY else formats.THINK
        self.backend = byte_backend(tokens)
        self.form = ReplyFormat(calls, Tools.read(options), reasoning, opening)
        ids = {each: self.backend.token_to_id(each) for each in tokens}
        self.result = compile_grammar(CompileRequest(answer, self.form, ids))
        self._tokenizer = LLTokenizer(self.backend.to_str(), None, [2])

    def matcher(self):
        assert not self.result.problem
        limits = LLParserLimits(**GRAMMAR_LIMITS)
        return LLMatcher(self._tokenizer, self.result.grammar, log_level=0, limits=limits)

    def accepts(self, text):
        matcher = self.matcher()
        return matcher.consume_tokens(self.backend.encode(text).ids) and matcher.is_accepting()

    def sample(self, seed):
        matcher, rng, token_ids = self.matcher(), random.Random(seed), []
        while not matcher.is_stopped():
            mask = np.unpackbits(
                np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"
            )
            token_ids.append(rng.choice(mask.nonzero()[0].tolist()))
            assert matcher.consume_token(token_ids[-1]), matcher.get_error()
        return self.backend.decode([x for x in token_ids if x != 2], skip_special_tokens=False)


@pytest.mark.parametrize("tokens", [MARKUP_TOKENS, []], ids=["tokens", "spelt"])
@pytest.mark.parametrize("calls", ALL_FORMATS)
def test_a_forced_call_fits_its_schema(calls, tokens):
    opening = "free" if calls is formats.HARMONY else "answer"
    grammar = Grammar(calls, tokens, opening=opening, tools=OFFERED, tool_choice="required")
    if calls is formats.HARMONY:  # A random model would reason without end.
        grammar.result.grammar = grammar.result.grammar.replace("/(?s:.*)/", "/a?/")
    schemas, seen = {x.name: x.schema for x in grammar.form.tools.offered}, set()
    for seed in range(12):
        _, content, found = parsed(grammar.form, [text := grammar.sample(seed)])
        assert found and content == "", text
        for name, arguments in found:
            checker = jsonschema.FormatChecker()
            jsonschema.validate(json.loads(arguments), schemas[name], format_checker=checker)
            seen |= {name, *json.loads(arguments)}
    assert len(seen) > 5


@pytest.mark.parametrize("tokens", [MARKUP_TOKENS, []], ids=["tokens", "spelt"])
@pytest.mark.parametrize("calls", ALL_FORMATS)
def test_a_free_reply_holds_only_its_strict_calls(calls, tokens):
    offered = [function("f", strict=True, n=SMALL, s={"type": "string"})]
    grammar, is_harmony = Grammar(calls, tokens, tools=offered), calls is formats.HARMONY
    thought = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
    thought = thought if is_harmony else "<think>\na <b>\n</think>\n\n"
    assert grammar.accepts(thought + "<|channel|>final<|message|>" * is_harmony + "Hello <b>.")
    assert grammar.accepts(thought + write_calls(calls, [("f", {"n": 1, "s": 'a\n"</b>'})]))
    for wrong in [("f", {"n": 91, "s": ""}), ("f", {"n": 1}), ("g", {})]:
        assert not grammar.accepts(write_calls(calls, [wrong]))


@pytest.mark.parametrize("calls", ALL_FORMATS)
def test_a_call_or_a_structured_answer(calls):
    answer = constraint("json_schema", {"type": "object", "required": ["name"]}, "response_format")
    grammar = Grammar(calls, answer=answer, tools=[function("f", n=SMALL)])
    header = "<|channel|>final<|message|>" * (calls is formats.HARMONY)
    assert grammar.accepts(header + '{"name": "Ada"}') and not grammar.accepts(header + "Ada")
    assert grammar.accepts(write_calls(calls, [("f", {"n": 1})]))


UNENFORCEABLE = {
    "propertyNames": ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"a": 1}),
    "uniqueItems": ({"type": "array", "uniqueItems": True}, [1]),
    "format": ({"type": "string", "format": "path"}, "/a"),
    "oneOf": ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5),
    "pattern": ({"type": "string", "pattern": "^(?!x).*$"}, "a"),
    "not": ({"type": "string", "not": {"const": "x"}}, "a"),
    "patternProperties": ({"type": "object", "patternProperties": {"a": {}, "b": {}}}, {"a": 1}),
    "multipleOf": ({"type": "number", "multipleOf": 1e-12}, 2),
}


@pytest.mark.parametrize("keyword", UNENFORCEABLE)
@pytest.mark.parametrize("calls", SYNTAXES)
def test_a_schema_is_enforced_as_far_as_it_can_be_unless_it_is_strict(calls, keyword):
    schema, value = UNENFORCEABLE[keyword]
    loose = Grammar(calls, tools=[function("f", n=SMALL, x=schema)], tool_choice="required")
    assert loose.result.unenforced == [keyword]
    assert loose.accepts(write_calls(calls, [("f", {"n": 1, "x": value})]))
    assert not loose.accepts(write_calls(calls, [("f", {"n": 91, "x": value})]))
    strict = Grammar(calls, tools=[function("f", strict=True, x=schema)]).result
    assert strict.param == "tools" and f"but {keyword} in the schema of f cannot" in strict.problem


@pytest.mark.parametrize("calls", SYNTAXES)
@pytest.mark.parametrize(
    ("form", "right", "wrong"),
    [
        ("date", "2024-02-29", "2023-04-31"),
        ("date-time", "2024-12-31T23:59:00.5+01:00", "2024-12-31 23:59"),
        ("email", "a.b@example.com", "a@"),
        ("uri", "https://example.com/a?b=c#d", "a b"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123"),
    ],
)
def test_string_formats(calls, form, right, wrong):
    grammar = Grammar(calls, tools=[function("f", True, s={"type": "string", "format": form})])
    assert grammar.accepts(write_calls(calls, [("f", {"s": right})]))
    assert not grammar.accepts(write_calls(calls, [("f", {"s": wrong})]))


def test_many_choices_and_many_optional_properties():
    words = [f"word {i}" for i in range(20000)]
    grammar = Grammar(formats.HERMES, answer=constraint("choice", words, "guided_choice"))
    assert grammar.accepts("word 2099") and not grammar.accepts("word")
    schema = {"type": "object", "properties": {f"p{i}": SMALL for i in range(600)}}
    grammar = Grammar(formats.HERMES, answer=constraint("json_schema", schema, "guided_json"))
    assert grammar.accepts('{"p1": 1, "p599": 2}')
