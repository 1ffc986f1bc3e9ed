"""No request makes the server do work that other requests would have to wait for."""

import threading

import httpx
import pytest
from servers import wait_until, web

from despina.api.llms import fields
from despina.text.chat.conversation import MAX_MESSAGES
from despina.text.detokenizer import Vocabulary


def test_the_samples_of_a_scored_prompt_share_its_encoding_off_the_loop(server, monkeypatch):
    threads, label = [], Vocabulary.label

    def counting(self, token_id):
        threads.append(threading.current_thread().name)
        return label(self, token_id)

    monkeypatch.setattr(Vocabulary, "label", counting)
    body = {"prompt": [5] * 2000, "echo": True, "logprobs": 2, "n": 50, "max_tokens": 1}
    choices = web.post(f"{server.url}/v1/completions", json=body, timeout=60).json()["choices"]
    assert [len(each["logprobs"]["top_logprobs"]) for each in choices] == [2001] * 50
    assert len(threads) < 5 * 2000 and all(each.startswith("asyncio") for each in threads)


@pytest.mark.parametrize("count", [MAX_MESSAGES + 1, 400000])
@pytest.mark.parametrize(
    ("path", "field"),
    [("chat/completions", "messages"), ("responses", "input"), ("messages", "messages")],
)
def test_too_many_messages_are_refused_before_they_are_read(
    server, path, field, count, monkeypatch
):
    decoded, decode = [], fields._decode_in_parts
    monkeypatch.setattr(fields, "_decode_in_parts", lambda *x: decoded.append(1) or decode(*x))
    items = b",".join([b'{"role":"user","content":"a"}'] * count)
    body = b'{"%b":[%b]}' % (field.encode(), items)
    message = web.post(f"{server.url}/v1/{path}", content=body).json()["error"]["message"]
    assert message.startswith(field) and f"the limit is {MAX_MESSAGES}" in message
    assert len(decoded) <= 2


@pytest.mark.parametrize("last", [[10**6], [5] * 5000])
def test_the_engine_sees_no_prompt_of_a_batch_that_is_refused(server, last):
    body = {"prompt": [[5] * 100] * 4095 + [last], "max_tokens": 1}
    assert "prompt at index 4095" in web.post(f"{server.url}/v1/completions", json=body).text
    assert web.post(f"{server.url}/v1/completions", json={"prompt": "a"}).is_success
    assert len(server.requests) == 1


def test_the_engine_sees_few_prompts_of_a_batch_that_is_abandoned(server):
    def body():
        yield b'{"max_tokens": 1, "stream": true, "prompt": [%b]}' % b",".join([prompt] * 4096)

    prompt = str([5] * 500).encode()
    server.reads.clear()  # As an engine in a long step.
    try:
        with httpx.stream("POST", f"{server.url}/v1/completions", content=body(), timeout=60):
            wait_until(lambda: server.client.open_sequences > 3000)
        wait_until(lambda: not server.client.open_sequences)
    finally:
        server.reads.set()
    assert web.post(f"{server.url}/v1/completions", json={"prompt": "a"}, timeout=60).is_success
    assert len(server.requests) < 1000
