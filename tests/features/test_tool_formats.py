"""Each family's way to write a call and to reason, on a random model that grammars constrain."""

import json
import shutil

import pytest
from checkpoints import random_checkpoint
from clients import openai_client
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import running_server
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

import despina
from despina.text.chat import tools
from despina.text.chat.parser import ReplyReader

ARGUMENTS = {
    "type": "object",
    "properties": {"n": {"enum": [1, "}"]}},
    "required": ["n"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "NAME", "parameters": ARGUMENTS}},
    {"type": "function", "function": {"name": "g"}},
]
F, G = '{"name": "NAME", "arguments": {"n": "}"}}', '{"name": "g", "arguments": {}}'
BOTH = [("NAME", {"n": "}"}), ("g", {})]
REPLIES = [
    (
        tools.QWEN,
        f"Hm.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>",
        "",
        "Hm.",
        BOTH,
    ),
    (
        tools.QWEN,
        f"<think>\nSo <b>\n</think>\n\n<tool_call>{G}</tool_call>",
        "So <b>",
        "",
        BOTH[1:],
    ),
    (tools.QWEN, "<think>a</think> b <tool_call>{oops} ", "a", "b <tool_call>{oops} ", []),
    (tools.QWEN, "<thin <tool_cal", "", "<thin <tool_cal", []),
    (tools.QWEN, "<think>cut sho", "cut sho", "", []),
    (tools.LLAMA, f"{F}; {G}".replace("arguments", "parameters"), "", "", BOTH),
    (tools.LLAMA, f"<|python_tag|>{G}", "", "", BOTH[1:]),
    (tools.LLAMA, '{"name": "Ada"}', "", '{"name": "Ada"}', []),
    (tools.LLAMA, f"As in {G}", "", f"As in {G}", []),
    (tools.MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", "", "", BOTH),
    (
        tools.LATER_MISTRAL,
        'Ok[TOOL_CALLS]NAME[ARGS]{"n": "}"}[TOOL_CALLS]g[ARGS]{}',
        "",
        "Ok",
        BOTH,
    ),
]


@pytest.mark.parametrize(("form", "text", "reasoning", "content", "calls"), REPLIES)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(cuts=st.lists(st.integers(0, 120), max_size=60))
def test_a_reply_is_divided_alike_however_it_arrives(form, text, reasoning, content, calls, cuts):
    reader = ReplyReader(
        form, tools.Tools.read({"tools": TOOLS}), may_think=True, is_thinking=False
    )
    ends = [*sorted(cuts), None]
    parts = [reader.add(text[a:b], last=b is None) for a, b in zip([0, *ends], ends, strict=False)]
    assert "".join(each.reasoning for each in parts) == reasoning
    assert "".join(each.content for each in parts) == content
    assert [(x.name, json.loads(x.arguments)) for each in parts for x in each.tool_calls] == calls


# A template with what marks the family, and the family's own tokens.
FAMILIES = {
    "qwen": ("<tool_call>", ["<tool_call>", "</tool_call>", "<think>", "</think>"]),
    "llama": ('ipython "parameters"', ["<|python_tag|>"]),
    "mistral": ("[TOOL_CALLS]", ["[TOOL_CALLS]"]),
    "later mistral": ("[TOOL_CALLS] [ARGS]", ["[TOOL_CALLS]", "[ARGS]"]),
    "none": ("", []),
}
TEMPLATE = """{# MARKS #}{{ tools | tojson }}{% for m in messages %}{{ m.content }}
{% for c in m.tool_calls %}{{ c.function.arguments.n + 1 }}{% endfor %}{% endfor %}{{ opening }}"""
ASK = [{"role": "user", "content": "Go."}]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("weights"), "llama")


def write_family(folder, family, weights):
    marks, added = FAMILIES[family]
    pieces = ["<a>", "<b>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    made = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    made.add_special_tokens(pieces[:3])
    made.add_tokens([AddedToken(each, special=family != "qwen") for each in added])
    shutil.copytree(weights, folder, dirs_exist_ok=True)
    made.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    config["chat_template"] = TEMPLATE.replace("MARKS", marks)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return made


def test_reasoning_and_calls_reach_the_openai_client(weights, tmp_path):
    made = write_family(tmp_path, "qwen", weights)
    asked = {"model": "any", "messages": ASK, "tools": TOOLS, "tool_choice": "required", "seed": 1}
    asked["logit_bias"] = {made.token_to_id("</think>"): 2, made.token_to_id("<end>"): 9}
    asked["extra_body"] = {"chat_template_kwargs": {"opening": "<think>\n"}}
    with running_server(tmp_path, "--speculate") as server:
        create = openai_client(server).chat.completions.create
        whole = create(**asked).choices[0].message
        deltas = [each.choices[0].delta for each in create(**asked, stream=True)]
    assert whole.reasoning_content and whole.tool_calls and whole.content is None
    assert "".join(getattr(x, "reasoning_content", "") for x in deltas) == whole.reasoning_content
    calls = [(x.index, x.function.arguments) for each in deltas for x in each.tool_calls or ()]
    assert calls == list(enumerate(each.function.arguments for each in whole.tool_calls))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_required_call_is_enforced(family, weights, tmp_path):
    made = write_family(tmp_path, family, weights)
    soon = {
        made.token_to_id(each): 40.0 for each in ("</think>", "<end>") if made.token_to_id(each)
    }
    options = {"tools": TOOLS, "n": 12, "seed": 0, "max_tokens": 400, "logit_bias": soon}
    options["temperature"] = 10  # Each choice is then about even.
    call = {"function": {"name": "NAME", "arguments": '{"n": 1}'}}
    history = [*ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}]

    with despina.LLM(tmp_path, device="cpu", show_progress=False) as llm:
        results = llm.chat(history, tool_choice="required", **options)
        assert {(x.finish_reason, x.text) for x in results} == {("tool_calls", "")}
        calls = {(each.name, each.arguments) for x in results for each in x.tool_calls}
        assert calls == {("NAME", '{"n": 1}'), ("NAME", '{"n": "}"}'), ("g", "{}")}
        for result in llm.chat(ASK, tool_choice=TOOLS[1], **options):
            assert [each.name for each in result.tool_calls] == ["g"]
        for result in llm.chat(ASK, guided_choice=["no"], **options):
            assert result.tool_calls or result.text == "no"
        strict = [{"function": TOOLS[0]["function"] | {"strict": True}}]
        assert any(x.text for x in llm.chat(ASK, **options | {"tools": strict, "max_tokens": 30}))
        if family == "qwen":
            thinking = {"chat_template_kwargs": {"opening": "<think>\n"}, "tools": None}
            results = llm.chat(ASK, guided_choice=["no"], **options | thinking)
            assert {x.text for x in results} == {"no"} and any(x.reasoning for x in results)
