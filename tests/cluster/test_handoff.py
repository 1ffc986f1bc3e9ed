"""Prefill on one worker and decode on another gives what one engine gives."""

import base64
import importlib.util

import pytest
from checkpoints import SMOLLM
from clients import ROUTES, text
from clusters import SMALL_PROMPT, assert_same_as_single, cluster_file, complete, tp
from expected import COUNT, DAYS, greedy_text
from servers import free_ports, running_server, wait_until, web

USED = "despina_worker_used_blocks"
needs_nixl = pytest.mark.skipif(not importlib.util.find_spec("nixl"), reason="needs despina[nixl]")


@pytest.mark.parametrize(
    ("is_real", "context", "generation", "transport"),
    [
        (False, {}, {}, "tcp"),
        (False, {"num_instances": 2}, {"num_instances": 2}, "auto"),
        (True, tp(3), tp(1), "auto"),
        (False, tp(1), tp(3), "auto"),
    ],
    ids=["1+1", "2+2", "SmolLM2, tp3 into tp1", "tp1 into tp3"],
)
def test_each_layout(request, tiny_checkpoint, tmp_path, is_real, context, generation, transport):
    single = request.getfixturevalue("smollm_server" if is_real else "tiny_server")
    checkpoint = None if is_real else tiny_checkpoint
    path = cluster_file(tmp_path, checkpoint or SMOLLM, context, generation, max_seq_len=512)
    with running_server(path, env={"DESPINA_KV_TRANSPORT": transport}) as server:
        assert_same_as_single(server, single, DAYS, COUNT * 7, generation.get("num_instances", 1))
        assert text(server, "grpc stream", DAYS, 4) == greedy_text(DAYS, 4, checkpoint)
        assert f"comes by {'mapping' if transport == 'auto' else transport}" in server.output()


@pytest.mark.parametrize(
    ("context", "generation", "transport"),
    [(4, 1, "tcp"), pytest.param(1, 4, "nixl", marks=needs_nixl)],
)
def test_more_ranks_than_kv_heads(qwen, single, tmp_path, context, generation, transport):
    path = cluster_file(tmp_path, qwen, tp(context), tp(generation))
    with running_server(path, env={"DESPINA_KV_TRANSPORT": transport}) as server:
        assert_same_as_single(server, single, SMALL_PROMPT[:5], SMALL_PROMPT)


@pytest.fixture(scope="module")
def running_pair(qwen, tmp_path_factory):
    sections = [{"urls": [f"localhost:{port}"]} for port in free_ports(2)]
    local = {"max_local_prefill_length": 2}
    path = cluster_file(
        tmp_path_factory.mktemp("pair"), qwen, *sections, conditional_disagg_config=local
    )
    with running_server(path, env={"DESPINA_LEASE_SECONDS": "3"}) as server:
        server.context, server.generation = (f"http://{each['urls'][0]}" for each in sections)
        yield server


@pytest.fixture
def pair(running_pair):
    yield running_pair
    running_pair.wait_until_idle()


def post(url, prompt, params, **options):
    body = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "disaggregated_params": params}
    return web.post(f"{url}/v1/completions", json=body | options, timeout=60).json()


def ticket_for(pair, prompt, **options):
    reply = post(pair.context, prompt, {"request_type": "context_only"}, **options)
    (choice,) = reply["choices"]
    assert reply["prompt_token_ids"] == prompt and choice["finish_reason"] == "length"
    return choice["text"], choice["disaggregated_params"] | {"request_type": "generation_only"}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route(pair, single, route):
    prompt = "aa ab ac " * 20 + "ba " * ROUTES.index(route)
    assert text(pair, route, prompt, 5) == text(single, route, prompt, 5)


def test_the_prompts_scores_come_from_the_context_side(pair, single):
    before = pair.metric("despina_worker_prompt_tokens_total", worker="generation-0")
    got, want = (
        post(each.url, [9] * 70, None, echo=True, logprobs=1, n=2) for each in (pair, single)
    )
    assert got["choices"] == want["choices"]
    assert pair.metric("despina_worker_prompt_tokens_total", worker="generation-0") == before + 2


def test_blocks_that_the_decode_side_holds_are_not_sent(pair):
    sent = []
    for prompt in ([7] * 100, [7] * 96 + [8] * 10, [7] * 100):
        before = pair.metric("despina_handoff_blocks_total")
        complete(pair, prompt)
        sent.append(pair.metric("despina_handoff_blocks_total") - before)
    assert sent == [4, 1, 0]


def test_cached_tokens_are_those_of_the_context_side_and_not_the_fetched_ones(pair):
    def cached_tokens():
        body = {"prompt": list(range(200, 100, -1)), "max_tokens": 2}
        usage = web.post(f"{pair.url}/v1/completions", json=body, timeout=60).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached_tokens() == 0 and cached_tokens() > 60


def test_a_salt_holds_on_both_sides(pair):
    def totals():
        computed = pair.metric("despina_worker_prompt_tokens_total", worker="context-0")
        return computed, pair.metric("despina_handoff_blocks_total")

    for salt in "ab":
        computed, sent = totals()
        complete(pair, [11] * 100, cache_salt=salt)
        assert totals() == (computed + 100, sent + 4)


def test_a_short_prompt_skips_the_context_side(pair):
    before = pair.metric("despina_worker_prompt_tokens_total", worker="context-0")
    complete(pair, [5, 6])
    assert pair.metric("despina_worker_prompt_tokens_total", worker="context-0") == before


def test_a_client_may_carry_the_ticket_itself(pair):
    prompt, before = [11] * 80, pair.metric("despina_worker_handoffs_total")
    first, params = ticket_for(pair, prompt, temperature=5)
    assert pair.metric(USED, worker="context-0") == 3
    assert post(pair.generation, prompt, params, temperature=5)["choices"][0]["text"].startswith(
        first
    )
    assert pair.metric("despina_worker_handoffs_total") == before + 1


def test_an_unclaimed_lease_expires_and_the_prompt_is_computed_again(pair, single):
    prompt, before = [12] * 80, pair.metric("despina_handoff_failures_total")
    _, params = ticket_for(pair, prompt)
    wait_until(lambda: not pair.metric(USED))
    assert (
        post(pair.generation, prompt, params)["choices"] == post(single.url, prompt, {})["choices"]
    )
    assert pair.metric("despina_handoff_failures_total") == before + 1


def test_a_ticket_is_good_only_as_it_was_given(pair):
    prompt = [13] * 40
    _, params = ticket_for(pair, prompt)
    sealed = base64.b64decode(params["encoded_opaque_state"])
    elsewhere = sealed.replace(b"localhost", b"127.0.0.9")
    assert elsewhere != sealed
    for its_prompt, state in ([14] * 40, sealed), (prompt, elsewhere), (prompt, sealed[:20]):
        altered = params | {"encoded_opaque_state": base64.b64encode(state).decode()}
        assert (
            "was not issued for this prompt"
            in post(pair.generation, its_prompt, altered)["message"]
        )
    assert (
        "is required"
        in post(pair.generation, prompt, {"request_type": "generation_only"})["message"]
    )
    assert "request_type must be" in post(pair.context, prompt, {"request_type": "both"})["message"]


def test_quantised_weights_and_an_fp8_cache(qwen, tmp_path):
    """Ranks round their own shares, so the single server has as many."""
    options = {"quantization": "int4", "kv_cache_config": {"dtype": "fp8"}}
    flags = ["--tp-size=2", "--quantization=int4", "--kv-cache-dtype=fp8"]
    with (
        running_server(cluster_file(tmp_path, qwen, tp(2), tp(2), **options)) as server,
        running_server(qwen, *flags) as single,
    ):
        assert_same_as_single(server, single, SMALL_PROMPT[:5], SMALL_PROMPT)
        assert "(qwen2, int4)" in server.output()
