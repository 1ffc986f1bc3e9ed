"""Ways in which LLM servers fail their users, each on every route where it could happen."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import expected
import httpx
import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http
from checkpoints import random_checkpoint, write_sentencepiece_tokenizer
from clients import (
    ROUTES,
    STREAMS,
    RefusedError,
    chunks,
    generate,
    grpc_stream,
    infer,
    is_final,
    openai_client,
    streamed,
    text,
)
from expected import CAPITAL, COUNT, DAYS
from servers import running_server, web

every_route = pytest.mark.parametrize("route", ROUTES)
every_stream = pytest.mark.parametrize("route", STREAMS)
STORY = "Once upon a time"


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(lambda call: call(), calls))


@every_route
def test_greedy_text_is_that_of_transformers(server, route):
    assert text(server, route, STORY, 32) == expected.greedy_text(STORY, 32)


@pytest.mark.parametrize("route", ["openai stream", "http", "grpc stream"])
def test_greedy_text_among_sixteen_others(tiny, tiny_checkpoint, route):
    others = [
        lambda n=n: text(tiny, "openai", f"{n} hello" * n, 100, temperature=1.0, ignore_eos=True)
        for n in range(1, 17)
    ]
    *_, ours = at_once(*others, lambda: text(tiny, route, STORY, 32))
    assert ours == expected.greedy_text(STORY, 32, tiny_checkpoint)


@every_stream
def test_streaming_keeps_spaces(server, route):
    pieces = chunks(server, route, CAPITAL, 8)
    assert len(pieces) > 1 and "".join(pieces) == " Paris. Paris is the largest city in"


def test_streaming_keeps_spaces_that_a_lone_token_would_lose(tmp_path):
    tokenizer = write_sentencepiece_tokenizer(random_checkpoint(tmp_path, "llama"))
    prompt = "aa ab"
    with running_server(tmp_path) as server:
        ids = tokenizer.encode(prompt).ids
        whole = infer(server, http, "tensorrt_llm", input_ids=ids, request_output_len=12)
        wanted = tokenizer.decode(whole.as_numpy("output_ids")[0, 0].tolist())
        assert wanted.count(" ") > 3
        for route in ROUTES:
            assert prompt + text(server, route, prompt, 12) == wanted


@every_stream
@pytest.mark.parametrize(
    ("prompt", "max_tokens", "wanted"),
    [("聪明聪明聪明聪明", 10, "聪明聪明"), ("🦊🦊🦊🦊", 9, "🦊🦊🦊"), ("🦊🦊🦊🦊", 8, "🦊🦊")],
)
def test_streaming_keeps_characters_whole(server, route, prompt, max_tokens, wanted):
    assert text(server, route, prompt, max_tokens) == wanted


@every_route
@pytest.mark.parametrize("stop_words", ["Saturday", ["Saturday"]])
def test_stop_words_stop(server, route, stop_words):
    kept = "" if route.startswith("openai") else "Saturday"
    assert text(server, route, DAYS, 10, stop_words=stop_words) == f" Thursday, Friday, {kept}"


def test_no_part_of_a_stop_string_leaks(server):
    assert text(server, "openai stream", DAYS, 10, stop_words="Friday, Saturday") == " Thursday, "


def test_a_batch_of_texts(tiny, tiny_checkpoint):
    prompts = [CAPITAL, DAYS, COUNT]
    wanted = [
        (prompt + expected.greedy_text(prompt, 8, tiny_checkpoint)).encode() for prompt in prompts
    ]
    batch = {
        "text_input": np.array(prompts, object)[:, None],
        "max_tokens": np.full((3, 1), 8, np.int32),
    }
    for protocol in (http, grpc):
        assert infer(tiny, protocol, "ensemble", **batch).as_numpy("text_output").tolist() == wanted
    for stream in (False, True):
        got = [prompt.encode() if stream else b"" for prompt in prompts]
        for reply in streamed(tiny, "ensemble", stream=np.full((3, 1), stream), **batch):
            got[reply.as_numpy("batch_index").item()] += reply.as_numpy("text_output")[0]
        assert got == wanted
    reply = openai_client(tiny).completions.create(
        model="any", prompt=prompts, max_tokens=8, temperature=0, echo=True
    )
    assert [choice.text.encode() for choice in reply.choices] == wanted


def test_a_batch_of_padded_ids(tiny, tiny_checkpoint):
    prompts = [expected.tokenizer().encode(prompt) for prompt in (CAPITAL, DAYS, COUNT)]
    wanted = [prompt + expected.greedy_ids(prompt, 8, tiny_checkpoint) for prompt in prompts]
    longest = max(map(len, prompts))
    batch = {
        "input_ids": np.array(
            [each + [10**6] * (longest - len(each)) for each in prompts], np.int32
        ),
        "input_lengths": np.array([[len(each)] for each in prompts], np.int32),
        "request_output_len": np.full((3, 1), 8, np.int32),
    }
    reply = infer(tiny, http, "tensorrt_llm", **batch)
    padded = [[each + [-1] * (longest + 8 - len(each))] for each in wanted]
    assert reply.as_numpy("output_ids").tolist() == padded
    assert reply.as_numpy("sequence_length").tolist() == [[len(each)] for each in wanted]
    replies = streamed(tiny, "tensorrt_llm", **batch)
    got = {
        r.as_numpy("batch_index").item(): r.as_numpy("output_ids")[0, 0].tolist() for r in replies
    }
    assert got == dict(enumerate(wanted))


@pytest.mark.parametrize("route", ["openai", "generate", "grpc stream"])
def test_sampling_varies_and_a_seed_repeats(tiny, route):
    def story(**seed):
        return text(tiny, route, STORY, 24, temperature=1.0, top_k=50, **seed)

    *unseeded, first = at_once(*[story] * 8, lambda: story(random_seed=7))
    assert len(set(unseeded)) >= 7
    assert story(random_seed=7) == first


def test_several_samples(tiny):
    options = {"max_tokens": 24, "seed": 1, "temperature": 1.0}
    reply = openai_client(tiny).completions.create(
        model="any", prompt=STORY, n=4, extra_body={"top_k": 50}, **options
    )
    samples = {choice.index: STORY + choice.text for choice in reply.choices}
    assert list(samples) == [0, 1, 2, 3] and len(set(samples.values())) == 4
    options |= {"text_input": STORY, "top_k": 50, "num_return_sequences": 4}
    assert generate(tiny, **options)[0]["text_output"] == list(samples.values())
    assert samples == {
        each.as_numpy("sequence_index").item(): each.as_numpy("text_output")[0].decode()
        for each in streamed(tiny, "ensemble", **options)
    }


def test_logprobs_are_the_models(server):
    prompt = expected.tokenizer().encode(CAPITAL)
    new = expected.greedy_ids(prompt, 4)
    wanted = expected.logprobs(prompt + new)[range(4, 8), new].tolist()
    assert wanted == pytest.approx([-0.76, -0.62, -0.94, -0.12], abs=0.01)
    ids = {"input_ids": prompt, "request_output_len": 4, "return_log_probs": True}
    for reply in (
        infer(server, http, "tensorrt_llm", **ids),
        streamed(server, "tensorrt_llm", streaming=True, **ids)[-1],
        infer(server, grpc, "ensemble", text_input=CAPITAL, max_tokens=4, return_log_probs=True),
    ):
        assert reply.as_numpy("output_log_probs")[0, 0] == pytest.approx(wanted, abs=1e-4)
        assert reply.as_numpy("cum_log_probs")[0, 0] == pytest.approx(sum(wanted), abs=1e-4)


def test_neither_the_cache_nor_neighbours_change_a_bit(server):
    prompt = np.random.default_rng(9).integers(100, 40000, 300).tolist()

    def answer():
        reply = infer(
            server,
            grpc,
            "tensorrt_llm",
            input_ids=prompt,
            request_output_len=12,
            return_log_probs=True,
        )
        return reply.as_numpy("output_ids").tolist(), reply.as_numpy("output_log_probs").tobytes()

    before = server.metric("despina_prompt_tokens_total")
    alone = [answer() for _ in range(3)]
    assert server.metric("despina_prompt_tokens_total") - before == 300 + 1 + 1
    others = [lambda n=n: text(server, "openai", f"{n}, " * 9 * n, 20) for n in range(1, 8)]
    assert alone[0] == alone[1] == alone[2] == at_once(*others, answer)[-1]


@every_route
def test_an_overlong_prompt_is_refused_with_both_lengths(server, route):
    with pytest.raises(RefusedError, match=r"3000 tokens.* 2048") as refusal:
        text(server, route, " hello" * 3000, 8)
    assert refusal.value.status == (None if route == "grpc stream" else 400)


def test_odd_parameters_harm_nobody(server):
    running = openai_client(server).completions.create(
        model="any", prompt=COUNT, max_tokens=60, temperature=0, stream=True
    )
    got = next(running).choices[0].text
    odd = [{"top_p": 100.0}, {"temperature": -1.0}, {"repetition_penalty": 0.0}, {"top_k": -5}]
    cases = [(route, options) for route in ROUTES for options in odd]
    for route, options in [*cases, ("openai", {"logit_bias": {"49152": 5}})]:
        with pytest.raises(RefusedError, match=min(options)) as refusal:
            text(server, route, CAPITAL, 4, **options)
        assert refusal.value.status in (400, None)
    assert text(server, "openai", CAPITAL, 2, top_k=-1) == " Paris."
    assert got + "".join(each.choices[0].text for each in running) == expected.greedy_text(
        COUNT, 60
    )


def test_the_step_budget_is_no_length_limit(tiny, tiny_checkpoint):
    prompts = [
        f"{word}{' hello' * 999}"
        for word in ["one", "two", "three", "four", "five", "six", "seven", "ten"]
    ]
    answers = at_once(*(partial(text, tiny, "generate", each, 3) for each in prompts))
    assert answers == [expected.greedy_text(prompt, 3, tiny_checkpoint) for prompt in prompts]


@every_stream
def test_dropped_streams_are_cancelled(server, route):
    def drop_http(path, body):
        with web.stream("POST", server.url + path, json=body | {"stream": True}) as reply:
            events = filter(None, reply.iter_lines())
            assert all(next(events).startswith("data: {") for _ in range(3))

    before = server.metric("despina_generated_tokens_total")
    for _ in range(20):
        if route == "openai stream":
            drop_http("/v1/completions", {"prompt": COUNT, "max_tokens": 2000, "temperature": 0})
        elif route == "generate_stream":
            drop_http(
                "/v2/models/ensemble/generate_stream", {"text_input": COUNT, "max_tokens": 2000}
            )
        else:
            with grpc_stream(server) as stream:
                stream.send("ensemble", text_input=COUNT, max_tokens=2000, stream=True)
                assert not any(is_final(stream.receive()) for _ in range(3))
    server.wait_until_idle()
    assert server.metric("despina_generated_tokens_total") - before < 1000


def test_a_dropped_unary_request_is_cancelled(server):
    body = {"text_input": COUNT, "max_tokens": 2000}
    before = server.metric("despina_generated_tokens_total")
    with pytest.raises(httpx.ReadTimeout):
        web.post(f"{server.url}/v2/models/ensemble/generate", json=body, timeout=0.3)
    server.wait_until_idle()
    assert server.metric("despina_generated_tokens_total") - before < 1000


@pytest.mark.parametrize("model", ["ensemble", "tensorrt_llm_bls"])
@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize("stream", [False, True])
def test_every_mode_gives_the_text(server, model, route, stream):
    events = generate(server, route, model, text_input=CAPITAL, max_tokens=2, stream=stream)
    echo = "" if stream and route == "generate_stream" else CAPITAL
    assert "".join(event["text_output"] for event in events) == f"{echo} Paris."
