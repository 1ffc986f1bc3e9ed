"""The fields that agents, frameworks and vLLM's clients send."""

import json

import pytest
from api_agents import CITY
from chats import function
from clients import openai_client
from llguidance import LLMatcher, LLTokenizer
from scripted import MAX_SEQ_LEN, scripted_server
from servers import web

ASK = [{"role": "user", "content": "Hi"}]


def post(server, path="/v1/chat/completions", **fields):
    body = {"messages": ASK} if "chat" in path else {}
    return web.post(server.url + path, json=body | fields)


def chunks(server, **fields):
    lines = post(server, stream=True, **fields).text.splitlines()
    return [json.loads(each[6:]) for each in lines if each.startswith("data: {")]


def allows(server, text):
    """By the grammar of the latest request."""
    tokenizer = LLTokenizer(server.tokenizer.spec.tokenizer_json, None, [2])
    matcher = LLMatcher(tokenizer, server.requests[-1].grammar, log_level=0)
    return matcher.consume_tokens(server.tokenizer._encode(text, False)) and matcher.is_accepting()


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_harmless_fields_pass_and_unknown_ones_are_warned_of_once(server, caplog):
    harmless = dict.fromkeys(["prompt_cache_key", "safety_identifier", "service_tier"], "flex")
    options = {"include_usage": True, "include_obfuscation": False}
    for _ in range(2):
        reply = post(
            server, **harmless, metadata={"a": "b"}, store=True, stream_options=options, zzz=1
        )
        assert reply.status_code == 200
    assert [each.getMessage()[:15] for each in caplog.records] == ["The field 'zzz'"]
    assert "Did you mean 'temperature'?" in post(server, temprature=0).text
    assert "the limit is 64" in post(server, **{f"z{i}": 1 for i in range(65)}).text


@pytest.mark.parametrize(
    ("default", "options", "is_continuous"),
    [
        (False, {"include_usage": True}, False),
        (False, {"include_usage": True, "continuous_usage_stats": True}, True),
        (True, {"include_usage": True}, True),
    ],
)
def test_usage_is_in_the_last_chunk_only_unless_asked(default, options, is_continuous):
    with scripted_server(continuous_usage=default) as server:
        *early, last = chunks(server, stream_options=options)
    assert {"usage" in each for each in early} == {is_continuous}
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 7)


@pytest.mark.parametrize(
    ("reply", "fields", "content"),
    [
        ("Hø.", {}, "Hø."),
        ("One END two", {"stop": " END"}, "One"),
        ("a EN", {"stop": " END"}, "a EN"),
        (f"<think>x</think>\n\nSo.\n{call('f')}", {"tools": [function("f")]}, "So."),
    ],
)
def test_logprobs_are_those_of_the_content_alone(server, reply, fields, content):
    server.replies += [reply] * 3
    (whole,) = post(server, logprobs=True, top_logprobs=1, **fields).json()["choices"]
    entries = whole["logprobs"]["content"]
    assert bytes(x for each in entries for x in each["bytes"]).decode() == content
    assert whole["message"]["content"] == content and len(entries[0]["top_logprobs"]) == 1
    tables = [
        x["choices"][0]["logprobs"] for x in chunks(server, logprobs=True, top_logprobs=1, **fields)
    ]
    assert [each for table in tables[1:] for each in table["content"]] == entries
    if "tools" not in fields:
        (item,) = post(server, "/v1/responses", input="Hi", top_logprobs=1, **fields).json()[
            "output"
        ]
        assert item["content"][0]["logprobs"] == entries


def test_each_tool_is_constrained_by_its_own_flag(server):
    tools = [function("tight", strict=True, **CITY["properties"]), function("loose", a={}, b={})]
    assert post(server, tools=tools[1:]).is_success and server.requests[-1].grammar is None
    assert post(server, tools=tools).is_success
    assert allows(server, call("loose", b=1, c=2)) and allows(server, call("tight", city="Oslo"))
    assert allows(server, "Hello.") and not allows(server, call("tight", city="Rome"))


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_calls_and_not_the_prompt(server, mode):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "g"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    assert post(server, tools=[function("f"), function("g")], tool_choice=choice).is_success
    assert "Does f." in server.prompt and allows(server, call("g"))
    assert not allows(server, call("f")) and allows(server, "Hello.") == (mode == "auto")


def test_a_strict_schema_that_cannot_be_enforced_names_the_keyword(server):
    named = {"name": "x", "schema": {"type": "array", "uniqueItems": True}}
    assert post(server, response_format={"type": "json_schema", "json_schema": named}).is_success
    form = {"type": "json_schema", "json_schema": named | {"strict": True}}
    message = post(server, response_format=form).json()["message"]
    assert message.startswith("response_format is strict, but uniqueItems in its schema cannot")


@pytest.mark.parametrize("arguments", ['{"city": "Os', "", "[1]", '{"a": "\\ud800"}', "[" * 5000])
def test_broken_arguments_in_the_history_do_not_end_the_conversation(server, arguments):
    calls = [
        {"id": "a", "type": "function", "function": {"name": "no such", "arguments": arguments}}
    ]
    result = {"role": "tool", "tool_call_id": "a", "content": "Error."}
    messages = [*ASK, {"role": "assistant", "tool_calls": calls}, result]
    assert post(server, messages=messages).is_success
    assert '{"name": "no such", "arguments": {}}' in server.prompt


def test_vllms_fields_for_the_prompt(server):
    post(server, top_p=0)
    assert (server.requests[-1].sampling.top_k, server.requests[-1].sampling.top_p) == (1, 1)
    post(
        server, messages=[*ASK, {"role": "assistant", "content": "A"}], continue_final_message=True
    )
    assert server.prompt.endswith("[assistant]A")
    post(server, "/v1/completions", prompt="a" * 10**6 + "bcd", truncate_prompt_tokens=4)
    assert server.prompt == "abcd"
    post(server, "/v1/completions", prompt=[5] * 9000, truncate_prompt_tokens=-1, max_tokens=96)
    assert len(server.prompt) == MAX_SEQ_LEN - 96
    assert post(server, truncate_prompt_tokens=0).json()["param"] == "truncate_prompt_tokens"


def test_vllms_fields_for_the_reply(server):
    asked = {"return_token_ids": True, "prompt_logprobs": 1}
    (choice,) = post(server, "/v1/completions", prompt=[5, 6, 9], **asked).json()["choices"]
    assert choice["prompt_token_ids"] == [5, 6, 9]
    assert server.tokenizer.decode(choice["token_ids"]) == choice["text"] == "Hello."
    first, second, third = choice["prompt_logprobs"]
    assert first is None and {x: second[x]["rank"] for x in second} == {"6": None, "9": 1}
    assert third == {"9": {"logprob": -1.0, "rank": 1, "decoded_token": "'"}}
    reply = post(server, **asked).json()
    assert reply["prompt_token_ids"] == server.requests[-1].prompt
    assert len(reply["prompt_logprobs"]) == len(reply["prompt_token_ids"])
    streamed = chunks(server, return_token_ids=True)
    assert streamed[0]["prompt_token_ids"] == reply["prompt_token_ids"]
    token_ids = [x for each in streamed for x in each["choices"][0]["token_ids"]]
    assert token_ids == reply["choices"][0]["token_ids"] == choice["token_ids"]


def test_the_tokenizers_routes(server):
    post(server, tools=[function("f")])
    reply = post(server, "/tokenize", messages=ASK, tools=[function("f")]).json()
    assert (reply["tokens"], reply["max_model_len"]) == (server.requests[-1].prompt, MAX_SEQ_LEN)
    assert post(server, "/detokenize", tokens=reply["tokens"]).json() == {"prompt": server.prompt}
    long = post(server, "/tokenize", prompt="a " * 5000, return_token_strs=True).json()
    assert (long["count"], long["token_strs"][:2]) == (10000, ["a", "Ġ"])
    info = web.get(f"{server.url}/tokenizer_info").json()
    assert (info["bos_token"], info["chat_template"]) == ("<bos>", server.tokenizer.chat_template)
    assert next(iter(openai_client(server).models.list())).max_model_len == MAX_SEQ_LEN
