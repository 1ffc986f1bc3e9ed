"""The OpenAI routes, through the `openai` client."""

import json

import expected
import openai
import pytest
from checkpoints import SMOLLM
from clients import openai_client
from expected import CAPITAL, DAYS
from servers import web

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def client(server):
    return openai_client(server)


def complete(client, prompt=CAPITAL, **options):
    return client.completions.create(model=SMOLLM, prompt=prompt, **{"temperature": 0} | options)


def chat(client, messages=QUESTION, **options):
    return client.chat.completions.create(model=SMOLLM, messages=messages, temperature=0, **options)


def test_models_and_health(server, client):
    assert [model.id for model in client.models.list()] == [SMOLLM]
    assert web.get(f"{server.url}/health").status_code == 200
    with pytest.raises(openai.NotFoundError, match=SMOLLM):
        client.models.retrieve("other")


def test_chat_ends_at_the_end_of_its_turn(client):
    prompt = expected.tokenizer().apply_chat_template(QUESTION, add_generation_prompt=True)
    wanted = expected.greedy_ids(prompt["input_ids"], 60)
    reply = chat(client, max_completion_tokens=60)
    assert reply.choices[0].message.content == expected.greedy_text(prompt["input_ids"], 60)
    assert reply.choices[0].finish_reason == "stop"
    usage = len(prompt["input_ids"]), len(wanted)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == usage

    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    first, *events, last = chat(client, parts, stream=True, stream_options={"include_usage": True})
    assert first.choices[0].delta.role == "assistant"
    assert "".join(e.choices[0].delta.content for e in events) == reply.choices[0].message.content
    assert (last.choices, last.usage.total_tokens) == ([], sum(usage))
    assert last.usage.prompt_tokens_details.cached_tokens == usage[0] - 1
    assert not any(each.usage for each in [first, *events])


def test_chat_logprobs(client):
    (choice,) = chat(client, max_tokens=3, logprobs=True, top_logprobs=4).choices
    assert "".join(each.token for each in choice.logprobs.content) == choice.message.content
    for each in choice.logprobs.content:
        assert len(each.top_logprobs) == 4 and each.top_logprobs[0].logprob == each.logprob < 0


def test_a_prompt_is_scored_across_chunks(client):
    prompt = " ".join([DAYS] * 30)
    ids = expected.tokenizer().encode(prompt)
    (choice,) = complete(client, prompt, max_tokens=0, echo=True, logprobs=2).choices
    scored = choice.logprobs
    assert choice.text == "".join(scored.tokens) == prompt and len(ids) > 128
    wanted = expected.logprobs(ids)[range(len(ids) - 1), ids[1:]].tolist()
    assert scored.token_logprobs == pytest.approx([None, *wanted], abs=2e-4)
    assert all(map(prompt.startswith, scored.tokens, scored.text_offset))


def test_token_prompts_stops_and_bans(client):
    ids = expected.tokenizer().encode(CAPITAL)
    paris, period = expected.greedy_ids(ids, 2)
    (choice,) = complete(client, ids, extra_body={"stop_token_ids": [period]}).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" Paris", "stop", period)
    for ban in ({"logit_bias": {str(paris): -100}}, {"bad_words": ["Paris"]}):
        assert "Paris" not in complete(client, max_tokens=6, extra_body=ban).choices[0].text
    longer = complete(
        client, max_tokens=30, extra_body={"stop_token_ids": [period], "min_tokens": 5}
    )
    assert longer.usage.completion_tokens > 5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_token": 4}, "max_token is not a known option. Did you mean 'max_tokens'?"),
        ({"max_tokens": "many"}, "max_tokens is not valid"),
        ({"n": 0}, "n must be from 1 to 1024, not 0."),
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": [[1], [10**6]]}, "prompt at index 1 holds token id 1000000"),
        ({"prompt": [2**70]}, "prompt"),
        ({"best_of": 3}, "best_of is not supported"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ["x"] * 1000}, "stop holds 1000 strings; the limit is 256."),
    ],
    ids=lambda each: str(each)[:30],
)
def test_errors_name_the_field(client, fields, message):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(client, extra_body=fields)
    assert message in refusal.value.body["message"]


@pytest.mark.parametrize(
    "body", [b"", b"[1]", b"{", b"\xff", b"[" * 100000, b'{"prompt": "\\ud800"}']
)
@pytest.mark.parametrize("path", ["/v1/completions", "/v2/models/ensemble/generate"])
def test_a_body_that_is_not_a_json_object(smollm_server, path, body):
    reply = web.post(smollm_server.url + path, content=body)
    assert reply.status_code == 400 and "JSON" in reply.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it(server, encoding):
    body = json.dumps({"prompt": CAPITAL, "max_tokens": 2, "temperature": 0}, indent="\t")
    reply = web.post(
        f"{server.url}/v1/completions", content=body.replace("\n", "\r\n").encode(encoding)
    )
    assert reply.json()["choices"][0]["text"] == " Paris."
