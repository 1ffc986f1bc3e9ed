"""Replies in each format, however they are cut."""

import json
import random
import re
from typing import get_args

import pytest
from chats import function, parsed, parsed_at_every_cut

from despina.protocol.settings import ReasoningParser, ToolCallParser
from despina.text.chat import formats
from despina.text.chat.events import CallArguments
from despina.text.chat.formats import ReplyFormat, write_calls
from despina.text.chat.parsing import scanner
from despina.text.chat.parsing.parser import ReplyParser
from despina.text.chat.tools import Tools

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
OFFERED = [
    function("f", s=TEXT, n=NUMBER, either={"anyOf": [TEXT, {"type": "null"}]}, b={"enum": [True]}),
    function("g"),
]
F, G = '{"name": "f", "arguments": {"s": "}"}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", '{"s": "}"}'), ("g", "{}")]
ALL_FORMATS = [*dict.fromkeys(x for family in formats.CALL_FORMATS.values() for x in family)]


def reply_format(calls, opening="free", **options):
    reasoning = formats.HARMONY_ANALYSIS if calls is formats.HARMONY else formats.THINK
    return ReplyFormat(calls, Tools.read({"tools": OFFERED} | options), reasoning, opening)


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def xml(**values):
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return tagged(f"<function=f>\n{tags}</function>")


HERMES_REPLIES = [
    (f"Hm.\n{tagged(F)}\n{tagged(G)}\n", "", "Hm.", BOTH),
    (f"A\n{tagged(F)}\nB", "", "A\nB", BOTH[:1]),
    (f"<think>\nSo <b>\n</think>\n\n<tool_call>{G}</tool_call>", "So <b>", "", BOTH[1:]),
    ("<think>a</think> b <tool_call>{oops} ", "a", "b <tool_call>{oops} ", []),
    (tagged(G.replace('"g"', '"h"')), "", tagged(G.replace('"g"', '"h"')), []),
    (" <thin <tool_cal", "", " <thin <tool_cal", []),
    (f"<think>I will.\n{tagged(F)}", "I will.", "", BOTH[:1]),
    (f"<think>Or {tagged(F)}?</think>No.", f"Or {tagged(F)}?", "No.", []),
    ("<think>Use <tool_call> now", "Use <tool_call> now", "", []),
    (tagged('{"arguments": {"s": "}"}, "name": "f"}'), "", "", BOTH[:1]),
    (tagged('{ "name":"f","arguments":"{\\"s\\": \\"}\\"}" }'), "", "", BOTH[:1]),
    (tagged('{"name": "g"}') + tagged('{"name": "g", "arguments": null}'), "", "", BOTH[1:] * 2),
    (tagged('{"name": "f", "arguments": {"s": "a\nb\\\\"}'), "", "", [("f", '{"s": "a\\nb\\\\"}')]),
]
REPLIES = [(formats.HERMES, *each) for each in HERMES_REPLIES] + [
    (formats.LLAMA, f"{F}; {G}".replace("arguments", "parameters"), "", "", BOTH),
    (formats.LLAMA, f'<|python_tag|>{{"type": "function", {G[1:]}', "", "", BOTH[1:]),
    (formats.LLAMA, '{"name": "Ada"}', "", '{"name": "Ada"}', []),
    (formats.LLAMA, '{"name": "g", "age": 3}', "", '{"name": "g", "age": 3}', []),
    (formats.LLAMA, f"As in {G}", "", f"As in {G}", []),
    (formats.MISTRAL_LIST, f"[TOOL_CALLS] [{F}, {G}]", "", "", BOTH),
    (
        formats.MISTRAL,
        'Ok[TOOL_CALLS]f[ARGS]{"s": "}"}[TOOL_CALLS]g[CALL_ID]a12345678[ARGS]{}',
        *("", "Ok", BOTH),
    ),
    (
        formats.QWEN_XML,
        xml(s=" 12\n", n="12", either="12", b="True", other="[1]"),
        *("", "", [("f", '{"s": " 12\\n", "n": 12, "either": "12", "b": true, "other": [1]}')]),
    ),
    (formats.QWEN_XML, xml(either="null", n="x"), "", "", [("f", '{"either": null, "n": "x"}')]),
    (formats.QWEN_XML, "<function=g>\n</function>", "", "", BOTH[1:]),
    (
        formats.HARMONY,
        "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>commentary<|message|>"
        'Now.<|end|><|start|>assistant<|channel|>analysis to=functions.f code<|message|>{"s": "}"}',
        *("So.", "Now.", BOTH[:1]),
    ),
    (formats.HARMONY, "No header.", "", "No header.", []),
    (formats.HARMONY, "<|channel|>final <|constrain|>json<|message|>{}\n", "", "{}\n", []),
]


@pytest.mark.parametrize(("calls", "text", "reasoning", "content", "found"), REPLIES)
def test_a_reply_is_divided_alike_however_it_arrives(calls, text, reasoning, content, found):
    assert parsed_at_every_cut(reply_format(calls), text) == (reasoning, content, found)


@pytest.mark.parametrize("calls", ALL_FORMATS)
def test_a_mangled_reply_is_divided_alike_however_it_arrives(calls):
    rng, form = random.Random(0), reply_format(calls)
    written = write_calls(calls, [("f", {"s": 'a"\n', "n": 1, "x": [{}]}), ("g", {})])
    words = re.findall(r"<[^<>]*>|\w+|.", f"<think>a </think> b {written} c", re.S)
    for _ in range(60):
        kept = [
            rng.choice(words) if rng.random() < 0.05 else x for x in words if rng.random() < 0.93
        ]
        text, is_cut = "".join(kept[: rng.randint(len(kept) // 2, 200)]), rng.random() < 0.5
        assert parsed(form, [*text, ""], is_cut) == parsed(form, [text], is_cut), text


def test_only_the_first_call_is_given_if_they_may_not_be_parallel():
    form = reply_format(formats.HERMES, parallel_tool_calls=False)
    assert parsed_at_every_cut(form, tagged(F) + tagged(G)) == ("", "", BOTH[:1])


@pytest.mark.parametrize("calls", ALL_FORMATS)
def test_a_forced_call_that_is_cut_off_is_a_partial_call_and_never_content(calls):
    arguments = {"n": 12, "s": "Oslo"}
    text, form = write_calls(calls, [("f", arguments)]), reply_format(calls, tool_choice="required")
    for end in range(len(text) + 1):
        _, content, found = parsed(form, [text[:end]], is_cut=True)
        assert content == "" and (found or "slo" not in text[:end]), text[:end]
        assert all(name == "f" and json.dumps(arguments).startswith(x) for name, x in found)
    assert parsed(form, [text[: text.index("lo")]], is_cut=True)[2] == [("f", '{"n": 12, "s": "Os')]


@pytest.mark.parametrize("calls", ALL_FORMATS)
def test_arguments_stream_as_they_are_made(calls):
    text, parser = write_calls(calls, [("f", {"s": "one two"})]), ReplyParser(reply_format(calls))
    found = parser.add(text[: text.index(" two")])
    assert "".join(x.text for x in found if isinstance(x, CallArguments)) == '{"s": "one'


@pytest.mark.parametrize("calls", ALL_FORMATS)
@pytest.mark.parametrize("unit", ['}{"<', " ", "<tool_call>", "a"])
def test_parsing_is_linear(calls, unit, monkeypatch):
    """The scanner holds no more than a marker, so each character is looked at a few times."""
    held, feed = [], scanner.Scanner.feed

    def counting(self, text):
        must_run = feed(self, text)
        held.append(len(self._text))
        return must_run

    monkeypatch.setattr(scanner.Scanner, "feed", counting)
    long = unit * 300
    text = f"<think>{long}</think>{long}" + write_calls(calls, [("f", {"s": long})])
    parsed(reply_format(calls), [text[at : at + 4] for at in range(0, len(text), 4)])
    assert max(held) < 50


def test_each_parser_that_a_flag_names_exists():
    assert set(get_args(ToolCallParser)) == formats.CALL_FORMATS.keys()
    assert set(get_args(ReasoningParser)) == formats.REASONING_FORMATS.keys()
