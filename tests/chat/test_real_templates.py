"""Each family's own chat template, as the `trl` package carries it."""

import asyncio
import json
import os
import subprocess
import sys

import pytest
from chats import END, byte_tokenizer, function, parsed_at_every_cut
from llguidance import LLMatcher, LLTokenizer

from despina.text.chat import formats
from despina.text.chat.conversation import Message, ToolCall
from despina.text.chat.prompting import Chat
from despina.text.grammars.check import compile_grammar
from despina.text.grammars.messages import CompileRequest

PACKAGE = "trl==1.20.0"
# For each template: its format, and what ends a turn that holds calls.
FAMILIES = {
    "qwen2_5": (formats.HERMES, "<|im_end|>"),
    "qwen3": (formats.HERMES, "<|im_end|>"),
    "qwen3_coder": (formats.QWEN_XML, "<|im_end|>"),
    "qwen3_5_think": (formats.QWEN_XML, "<|im_end|>"),
    "llama3_1": (formats.LLAMA, "<|eot_id|>"),
    "llama3_2": (formats.LLAMA, "<|eot_id|>"),
    "mistral_medium_3_5": (formats.MISTRAL, END),
    "gemma4_v10": (formats.GEMMA4, "<|tool_response>"),
    "gptoss": (formats.HARMONY, "<|call|>"),
    "glm4moe": (formats.GLM45, "<|observation|>"),
    "glm4_7": (formats.GLM47, "<|observation|>"),
    "deepseekv3_v4": (formats.DEEPSEEK_V3, "<｜end▁of▁sentence｜>"),
    "deepseekv3_v5": (formats.DEEPSEEK_V31, "<｜end▁of▁sentence｜>"),
    "deepseekv4_1_flash": (formats.DEEPSEEK_V41, "<｜end▁of▁sentence｜>"),
}
WITHOUT_TOOLS = [
    "gemma",
    "gemma3",
    "mistral",
    "llama3",
    "phi3_5",
    "deepseek_r1_distill",
    "lfm2_2_5",
]
ARGUMENTS = {
    "city": 'Os"lo\n<b> {ø}',
    "days": 3,
    "exact": True,
    "more": {"a": [1.5, "x", False]},
    "zip": "0150",
}
TYPES = ["string", "integer", "boolean", "object", "string"]
PROPERTIES = {key: {"type": kind} for key, kind in zip(ARGUMENTS, TYPES, strict=True)}
TOOLS = [function("get_weather", strict=True, **PROPERTIES), function("now", strict=True)]


@pytest.fixture(scope="session")
def templates(pytestconfig):
    """Only its data files are read, so it needs none of its dependencies."""
    folder = pytestconfig.cache.mkdir(f"{PACKAGE}-{os.environ.get('PYTEST_XDIST_WORKER', '')}")
    if not (folder / "trl").is_dir():
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", folder, PACKAGE]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return lambda name: (folder / f"trl/chat_templates/{name}.jinja").read_text()


def call(call_id, name="now", **arguments):
    return ToolCall(call_id, name, json.dumps(arguments, ensure_ascii=False))


def render(tokenizer, messages, **options):
    return asyncio.run(Chat(tokenizer, options).render(messages))[0]


def check_round_trip(source, calls_format, end_of_turn):
    tokenizer, thinks = byte_tokenizer(source), {"chat_template_kwargs": {"enable_thinking": True}}
    is_single = calls_format in (formats.LLAMA, formats.HARMONY)
    calls = [call("a", "get_weather", **ARGUMENTS), call("b")][: 1 if is_single else 2]
    question, results = Message("user", "Weather?"), [Message("tool", "Fine.")] * len(calls)
    turn = Message("assistant", "", "Let me see.", calls)
    prompt = render(tokenizer, [question], tools=TOOLS, **thinks)
    whole = render(tokenizer, [question, turn, *results], tools=TOOLS, **thinks)
    assert "Does get_weather." in prompt and whole.startswith(prompt)
    reply = whole.removeprefix(prompt).partition(end_of_turn)[0]

    form = Chat(tokenizer, {"tools": TOOLS}).reply_format(asyncio.run(tokenizer.encode(prompt)))
    assert form.calls == calls_format
    reasoning, content, found = parsed_at_every_cut(form, reply)
    assert (reasoning, content) == ("Let me see." * ("Let me see." in reply), "")
    assert [(name, json.loads(x)) for name, x in found] == [
        (each.name, json.loads(each.arguments)) for each in calls
    ]
    return tokenizer, form, reply


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_the_template_writes_is_read_back_and_fits_the_grammar(templates, name):
    tokenizer, form, reply = check_round_trip(templates(name), *FAMILIES[name])
    # The template puts the recipient first, where the model puts it after the channel.
    reply = reply.replace(
        " to=functions.get_weather<|channel|>commentary ",
        "<|channel|>commentary to=functions.get_weather <|constrain|>",
    )
    grammar = compile_grammar(CompileRequest(None, form, tokenizer.markup_tokens(form))).grammar
    matcher = LLMatcher(LLTokenizer(tokenizer.spec.tokenizer_json, None, [2]), grammar)
    assert matcher.consume_tokens(asyncio.run(tokenizer.encode(reply))) and matcher.is_accepting()


def conversations():
    """Each is valid in some API. Every word that begins with w_ must reach the model."""
    system, user, assistant = (
        lambda n, role=role: Message(role, f"w_{role}{n}")
        for role in ("system", "user", "assistant")
    )
    first, second = call("call_1", a="w_first"), call("toolu_0123456789", a="w_second")
    both = Message("assistant", "I will.", "Hm.", [first, second])
    results = [Message("tool", f"w_result{x.id}", tool_call_id=x.id) for x in (second, first)]
    broken = Message("assistant", tool_calls=[ToolCall("", "now", '{"city": "Os')])
    yield [system(1), user(1)]
    yield [system(1), system(2), user(1), user(2), assistant(1), assistant(2), system(3), user(3)]
    yield [system(1)]
    yield [assistant(1), user(1), Message("assistant"), user(2)]
    yield [system(1), user(1), both, *results]
    yield [user(1), both, *results, user(2)]
    yield [user(1), assistant(1), both, *results, system(1), user(2)]
    yield [user(1), broken, Message("tool", "w_error"), assistant(1), user(2)]
    yield [system(1), results[0], assistant(1), user(1)]


def check_conversations(source):
    tokenizer = byte_tokenizer(source)
    odd = {"type": "function", "function": {"name": "w_odd"}}
    odder = function("w_odder", n={"enum": [1, 2], "default": 1}, m={"type": ["array", "null"]})
    for messages in conversations():
        words = [word for word in repr(messages).replace('"', "'").split("'") if "w_" in word]
        for tools in [], [odd], [odder]:
            prompt = render(tokenizer, messages, tools=tools)
            missing = [x for x in words + [y["function"]["name"] for y in tools] if x not in prompt]
            assert not missing, prompt


@pytest.mark.parametrize("name", [*FAMILIES, *WITHOUT_TOOLS])
def test_any_valid_conversation_is_rendered(templates, name):
    check_conversations(templates(name))


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "gemma3"])
def test_a_conversation_that_the_template_takes_is_left_alone(templates, name):
    from transformers.utils.chat_template_utils import render_jinja_template

    roles = ["system", "user", "assistant", "user"]
    messages, source = [{"role": each, "content": each} for each in roles], templates(name)
    (wanted,), _ = render_jinja_template(
        [messages], chat_template=source, add_generation_prompt=True, bos_token="<bos>"
    )
    assert render(byte_tokenizer(source), messages) == wanted


def test_reasoning_effort_reaches_the_template(templates):
    question, qwen = [Message("user", "Hi")], byte_tokenizer(templates("qwen3"))
    assert "Reasoning: low" in render(
        byte_tokenizer(templates("gptoss")), question, reasoning_effort="low"
    )
    assert render(qwen, question, reasoning_effort="none").endswith("</think>\n\n")
    assert not render(qwen, question, reasoning_effort="high").endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("name", "asked", "shown"),
    [
        ("qwen3_8", "high", "effort is set to xhigh"),
        ("qwen3_8", "minimal", "effort is set to low"),
        ("mistral_medium_3_5", "low", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", "none", '"reasoning_effort": "none"'),
        ("deepseekv4_1_flash", "none", "</think>"),
    ],
)
def test_an_effort_that_a_template_refuses_becomes_the_nearest(templates, name, asked, shown):
    tokenizer = byte_tokenizer(templates(name))
    assert shown in render(tokenizer, [Message("user", "Hi")], reasoning_effort=asked)
