"""Chat completions, Responses and Messages, through the `openai` and `anthropic` clients."""

import json
import random

import anthropic
import jsonschema
import openai
import pytest
from api_agents import AGENTS, CITY, ChatAgent
from clients import anthropic_client, openai_client
from scripted import MAX_SEQ_LEN, scripted_server
from servers import web

from despina.api.llms import fields as request_fields
from despina.api.openai.responses import store

OSLO = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
PARIS = OSLO.replace("Oslo", "Paris")
CALLS = "<think>\nTwo.\n</think>\n\nOn it." + "".join(
    f"\n<tool_call>\n{each}\n</tool_call>" for each in (OSLO, PARIS)
)
ASK = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": ASK},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": ASK, "max_tokens": 20},
    "/v1/messages/count_tokens": {"messages": ASK},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}
each_way = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


def post(server, path, **fields):
    return web.post(server.url + path, json=BODIES[path] | fields)


def events_of(reply):
    return [json.loads(x[6:]) for x in reply.text.splitlines() if x.startswith("data: {")]


def scripted_loop(server, agent):
    server.replies += [CALLS, "Cold, and warm. ø", "Bye."]
    turns = [agent.ask("Weather?"), agent.answer(["3", "21"]), agent.ask("Thanks.")]
    return turns, [each.prompt for each in server.requests[-3:]]


@each_way
@pytest.mark.parametrize("agent", AGENTS)
def test_a_tool_loop_is_the_same_in_every_api(server, agent, streams):
    server.cached_tokens = 16
    turns, prompts = scripted_loop(server, agent(server, streams))
    calls = [("get_weather", {"city": city}) for city in ("Oslo", "Paris")]
    assert turns[0][:4] == ("Two.", "On it.", calls, "tool_calls")
    assert turns[0].tokens == (len(prompts[0]), 16, len(OSLO + PARIS) + 27, 8)
    assert turns[1][:4] == ("", "Cold, and warm. ø", [], "stop")
    assert f"<think>Two.</think>On it.<tool_call>\n{OSLO}" in server.prompt
    assert "[tool]3[end]\n[tool]21[end]" in server.prompt and server.prompt.count("Be brief") == 1
    assert (turns, prompts) == scripted_loop(server, ChatAgent(server, False))


def test_every_api_gets_the_same_tokens_from_a_real_engine(tiny_server):
    def loop(agent):
        first = agent.ask("Weather?", forced=True, seed=1)
        second = agent.answer(["3"], max_tokens=6, seed=2)
        # With no tools, the random model cannot choose a call whose arguments are loose.
        third = agent.ask("Where?", schema=CITY, seed=3, tool_choice=no_tools[type(agent)])
        return [each._replace(tokens=each.tokens[::2]) for each in (first, second, third)]

    no_tools = dict.fromkeys(AGENTS, "none") | {AGENTS[-1]: {"type": "none"}}
    wanted = call, text, answer = loop(ChatAgent(tiny_server, False))
    assert (call.ending, text.ending, answer.ending) == ("tool_calls", "length", "stop")
    jsonschema.validate(call.calls[0][1], CITY)
    jsonschema.validate(json.loads(answer.text), CITY)
    for agent in AGENTS:
        assert loop(agent(tiny_server, True)) == loop(agent(tiny_server, False)) == wanted


@each_way
@pytest.mark.parametrize("agent", AGENTS)
def test_a_call_that_is_cut_off_is_partial_and_the_conversation_goes_on(server, agent, streams):
    server.replies.append(f"<tool_call>\n{OSLO}\n</tool_call>")
    client = agent(server, streams)
    turn = client.ask("Weather?", forced=True, max_tokens=2 + OSLO.index("lo"))
    assert turn[:4] == ("", "", [("get_weather", {})], "length")
    assert client.answer(["Your call was broken."]).text == "Hello."


def test_the_order_of_a_responses_events(server):
    server.replies.append(CALLS.partition("\n<tool_call>\n" + PARIS)[0])
    tools = [{"type": "function", "name": "get_weather", "parameters": CITY}]
    events = events_of(post(server, "/v1/responses", stream=True, tools=tools))
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    kinds = [each["type"].removeprefix("response.") for each in events]
    item = (
        "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
    )
    call = "output_item.added {0}.delta {0}.done output_item.done"
    wanted = ["created in_progress", item.format("reasoning_text"), item.format("output_text")]
    wanted += [call.format("function_call_arguments"), "completed"]
    changes = [x for x, last in zip(kinds, ["", *kinds], strict=False) if x != last]
    assert changes == " ".join(wanted).split()
    from openai.types.responses import ResponseStreamEvent
    from pydantic import TypeAdapter

    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)


def test_the_store_is_bounded_and_forgets_the_least_recently_used(server, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 6000)
    api = openai_client(server).responses
    first, second = (api.create(model="any", input="a" * 1500) for _ in range(2))
    assert api.retrieve(first.id) == first
    third, unstored = api.create(model="any", input="a" * 1500), api.create(input="a", store=False)
    api.delete(third.id)
    assert api.retrieve(first.id) == first
    for gone in second, third, unstored:
        with pytest.raises(openai.NotFoundError, match="Send the whole conversation"):
            api.create(model="any", input="More.", previous_response_id=gone.id)


def test_stop_sequences_prefill_and_thinking_in_messages(server):
    api, asked = anthropic_client(server).messages, {"model": "any", "max_tokens": 50}
    prefilled = [*ASK, {"role": "assistant", "content": "Well,"}]
    server.replies.append(" one. Two")
    reply = api.create(**asked, messages=prefilled, stop_sequences=["."])
    assert (reply.content[0].text, reply.stop_reason) == (" one", "stop_sequence")
    assert reply.stop_sequence == "." and server.prompt.endswith("[assistant]Well,")
    api.create(**asked, messages=ASK, thinking={"type": "disabled"})
    assert server.prompt.startswith("null  False")
    api.create(**asked, messages=ASK, system="Hm.", output_config={"effort": "low"})
    assert server.prompt.startswith("null low True")
    counted = api.count_tokens(
        model="any", messages=ASK, system="Hm.", output_config={"effort": "low"}
    )
    assert counted.input_tokens == len(server.requests[-1].prompt)


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, "tools has a tool of type 'web_s"),
        ("/v1/responses", {"input": [{"type": "mcp_call"}]}, "input at index 0 is an item of type"),
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "x"}]}]}, "type 'x'"),
        ("/v1/responses", {"input": []}, "input is empty"),
        ("/v1/responses", {"background": True}, "background is not supported"),
        ("/v1/responses", {"max_output_tokens": 0}, "max_output_tokens must be at least 1"),
        ("/v1/responses", {"text": {"format": {"type": "x"}}}, "text.format needs a type"),
        ("/v1/responses", {"n": 2}, "n must be 1"),
        ("/v1/messages", {"tools": [{"type": "web_search_20250305"}]}, "type 'web_search_2025"),
        ("/v1/messages", {"messages": [{"role": "tool", "content": ""}]}, "index 0 needs a role"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "x"}]}]}, "type 'x'"),
        ("/v1/messages", {"stop_sequences": ["a"] * 300}, "stop_sequences holds 300"),
        ("/v1/messages", {"tool_choice": {"type": "any"}}, "tools is empty"),
        ("/v1/messages", {"temprature": 1}, "Did you mean 'temperature'?"),
        ("/v1/messages/count_tokens", {"system": "a" * 2**22}, "the limit is 4194304"),
        ("/v1/chat/completions", {"tools": [{"type": "custom"}]}, "type 'custom'"),
        ("/v1/chat/completions", {"web_search_options": {}}, "web_search_options is not supp"),
        ("/tokenize", {"messages": ASK}, "not both"),
        ("/detokenize", {"tokens": [-1]}, "tokens holds token id -1"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_bad_input_gets_each_apis_own_error(server, path, fields, message):
    reply = post(server, path, **fields)
    body, is_anthropic = reply.json(), "messages" in path
    assert reply.status_code == 400 and message in body["error"]["message"]
    assert body["type"] == ("error" if is_anthropic else "BadRequestError")
    assert body["error"]["type"] == ("invalid_request_error" if is_anthropic else body["type"])
    assert not server.requests


@pytest.mark.parametrize("agent", AGENTS)
def test_an_error_within_a_stream_is_raised(server, agent):
    server.replies.append(Exception("It broke."))
    with pytest.raises((openai.APIError, anthropic.APIError), match="It broke"):
        agent(server, True).ask("Hi")


@pytest.mark.parametrize("length", [MAX_SEQ_LEN, 10**6])
@pytest.mark.parametrize("agent", AGENTS)
def test_a_prompt_that_is_too_long_is_told_in_the_words_that_frameworks_know(server, agent, length):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as refusal:
        agent(server, False).ask("a" * length)
    if isinstance(error := refusal.value, openai.APIError):
        assert error.code == "context_length_exceeded"
        assert f"This model's maximum context length is {MAX_SEQ_LEN} tokens" in error.message
        assert "prompt is too long" in error.body["message"]
    else:
        assert f"tokens > {MAX_SEQ_LEN - 1} maximum" in error.message
        assert error.body["error"]["message"].startswith("prompt is too long: ")


def test_the_key_guards_every_route_and_other_origins_are_let_in_by_name(server):
    page = {"Origin": "https://app.example"}
    asks = page | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "a"}
    unasked = web.options(f"{server.url}/v1/messages", headers=asks)
    assert unasked.status_code == 405 and "Access-Control-Allow-Origin" not in unasked.headers
    with scripted_server(api_key="key", allowed_origins=frozenset(page.values())) as guarded:
        for path, body in BODIES.items():
            for headers, status in [
                ({}, 401),
                ({"x-api-key": "k"}, 401),
                ({"x-api-key": "key"}, 200),
            ]:
                reply = web.post(guarded.url + path, json=body, headers=headers | page)
                assert reply.status_code == status
                assert reply.headers["Access-Control-Allow-Origin"] == page["Origin"]
        for method, path in [
            ("GET", "/tokenizer_info"),
            ("GET", "/v1/responses/a"),
            ("DELETE", "/v1/responses/a"),
        ]:
            assert web.request(method, guarded.url + path).status_code == 401
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            anthropic_client(guarded).messages.count_tokens(model="any", messages=ASK)
        preflight = web.options(f"{guarded.url}/v1/messages", headers=asks)
        assert (preflight.status_code, preflight.headers["Access-Control-Allow-Headers"]) == (
            204,
            "a",
        )
        other = web.options(
            f"{guarded.url}/v1/messages", headers=asks | {"Origin": "https://b.example"}
        )
        assert other.status_code == 401 and "Access-Control-Allow-Origin" not in other.headers


def places(value):
    """Each container, with each of its keys."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize(("agent", "path"), [*zip(AGENTS[:2] + AGENTS[-1:], BODIES, strict=False)])
def test_a_wrong_value_anywhere_is_never_the_servers_failure(server, agent, path, monkeypatch):
    sent, parse = [], request_fields.parse
    monkeypatch.setattr(
        request_fields, "parse", lambda body, kind: sent.append(body) or parse(body, kind)
    )
    scripted_loop(server, agent(server, False))
    body, rng = json.loads(sent[-1]), random.Random(0)
    for holder, key in list(places(body)):
        right, holder[key] = (
            holder[key],
            rng.choice([None, -1, "", "x", [], [[]], [{}], {}, {"a": 1}]),
        )
        assert web.post(server.url + path, json=body).status_code in (200, 400), body
        holder[key] = right
