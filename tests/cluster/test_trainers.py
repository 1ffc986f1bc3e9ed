"""Pausing, sleep, new weights and adapters, on an engine of two ranks and in `despina.LLM`."""

import copy
import shutil
from contextlib import contextmanager
from itertools import chain, islice

import openai
import pytest
import torch
from adapters import adapted
from checkpoints import random_model, write_bpe_tokenizer
from clients import openai_client
from servers import running_server, wait_until, web

import despina

KEY = {"Authorization": "Bearer secret"}
PROMPT = [*range(3, 80)]
REQUEST = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """By name: a model, and its folder."""
    first = random_model("qwen2", max_position_embeddings=4096)
    second, diverged = copy.deepcopy(first), copy.deepcopy(first)
    for parameter in second.parameters():
        parameter.copy_(parameter.flip(0))
    diverged.model.layers[1].mlp.up_proj.weight[-1, -1] = torch.nan
    wider = random_model("qwen2", max_position_embeddings=4096, intermediate_size=128)
    models, made = {"first": first, "second": second, "diverged": diverged, "wider": wider}, {}
    for name, model in models.items():
        model.save_pretrained(folder := tmp_path_factory.mktemp(name))
        write_bpe_tokenizer(folder, 320)
        made[name] = model, folder
    return made


@pytest.fixture(scope="module")
def running(weights):
    flags = "--enable-trainer-routes", "--enable-adapter-routes", "--enable-sleep-mode"
    with running_server(weights["first"][1], "--tp-size=2", "--api-key=secret", *flags) as server:
        server.headers = KEY
        yield server


@pytest.fixture
def server(running, weights):
    assert post(running, "wake_up").is_success and reload(running, weights["first"][1]).is_success
    return running


def post(server, route, **body):
    return web.post(f"{server.url}/{route}", json=body, headers=KEY, timeout=60)


def reload(server, folder):
    kwargs = {"weights_path": str(folder)}
    return post(server, "collective_rpc", method="reload_weights", kwargs=kwargs)


def ask(server, **more):
    return post(server, "v1/completions", **REQUEST, max_tokens=8, **more)


def tokens(reply):
    return reply.raise_for_status().json()["choices"][0]["token_ids"]


def greedy(model, count=8, prompt=PROMPT):
    asked = {"max_new_tokens": count, "eos_token_id": None, "do_sample": False}
    return model.generate(torch.tensor([prompt]), **asked)[0, len(prompt) :].tolist()


@contextmanager
def begun_answer(server, max_tokens):
    """Its tokens, of which the first has come."""
    client = openai_client(server).with_options(api_key="secret")
    asked = {"model": None, "prompt": None, "max_tokens": max_tokens, "extra_body": REQUEST}
    with client.completions.create(**asked, stream=True) as chunks:
        token_ids = (token for chunk in chunks for token in chunk.choices[0].token_ids)
        yield chain([next(token_ids)], token_ids)


def test_the_routes_need_their_flags_and_the_key(server, single):
    for route in ("sleep", "collective_rpc", "v1/load_lora_adapter"):
        assert web.post(f"{server.url}/{route}").status_code == 401
        assert web.post(f"{single.url}/{route}").status_code == 404


def test_an_open_request_ends_on_the_old_weights_and_later_ones_get_the_new(server, weights):
    with begun_answer(server, 150) as answer:
        assert reload(server, weights["second"][1]).json() == {"results": [None, None]}
        assert [*answer] == greedy(weights["first"][0], 150)
    assert tokens(ask(server)) == greedy(weights["second"][0]) != greedy(weights["first"][0])


@pytest.mark.parametrize(
    ("name", "cause"), [("diverged", "up_proj.weight has a value"), ("wider", "another model")]
)
def test_bad_weights_leave_the_old_ones(server, weights, name, cause):
    refused = reload(server, weights[name][1])
    assert refused.status_code == 400 and cause in refused.text
    assert "is not a folder" in reload(server, "no/such").text
    assert tokens(ask(server)) == greedy(weights["first"][0])


def test_a_restarted_engine_keeps_the_latest_weights(server, weights, tmp_path):
    def restart():
        restarts = server.output().count("is ready again")
        server.rank("engine-0 rank 1").kill()
        wait_until(lambda: server.output().count("is ready again") > restarts, 120)

    assert reload(server, shutil.copytree(weights["second"][1], tmp_path / "latest")).is_success
    restart()
    assert tokens(ask(server)) == greedy(weights["second"][0])
    shutil.rmtree(tmp_path / "latest")
    restart()
    assert (refused := ask(server)).status_code == 503 and "no weights" in refused.text


def test_sleep_aborts_requests_and_level_2_needs_weights(server, weights):
    with begun_answer(server, 4000) as answer, pytest.raises(openai.APIError, match="aborted"):
        assert post(server, "sleep?level=2").is_success
        list(answer)
    assert web.get(f"{server.url}/is_sleeping", headers=KEY).json() == {"is_sleeping": True}
    assert "asleep" in ask(server).text and server.is_ready()
    assert "asleep" in reload(server, weights["second"][1]).text
    assert post(server, "wake_up?tags=weights").is_success
    assert post(server, "wake_up?tags=kv_cache").is_success
    assert "no weights" in ask(server).text
    assert reload(server, weights["second"][1]).is_success
    assert tokens(ask(server)) == greedy(weights["second"][0])
    assert post(server, "sleep?level=3").status_code == 400


def test_a_pause_that_keeps_requests_lets_them_span_two_sets_of_weights(server, weights):
    before = server.metric("vllm:generation_tokens_total")
    with begun_answer(server, 4000) as answer:
        assert post(server, "pause?mode=keep").is_success
        assert reload(server, weights["second"][1]).is_success
        old = [*islice(answer, int(server.metric("vllm:generation_tokens_total") - before))]
        assert post(server, "resume").is_success
        assert old == greedy(weights["first"][0], len(old))
        assert [*islice(answer, 8)] == greedy(weights["second"][0], 8, PROMPT + old)


def test_the_prefix_cache_can_be_reset(server):
    def cached():
        return ask(server).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached()] == [0, len(PROMPT) - 1]
    assert post(server, "reset_prefix_cache").is_success and cached() == 0


def test_adapters_come_and_go(server, weights, tmp_path):
    tuned = adapted(weights["first"][0], tmp_path, 0, target_modules=["q_proj", "down_proj"])
    adapter = {"lora_name": "tuned", "lora_path": str(tmp_path)}
    assert post(server, "v1/load_lora_adapter", **adapter).is_success
    assert "loaded already" in post(server, "v1/load_lora_adapter", **adapter).text
    assert tokens(ask(server, model="tuned")) == greedy(tuned) != tokens(ask(server))
    assert post(server, "v1/unload_lora_adapter", lora_name="tuned").is_success
    assert ask(server, model="tuned").status_code == 404
    absent = adapter | {"lora_path": str(tmp_path / "absent")}
    assert post(server, "v1/load_lora_adapter", **absent).status_code == 400


def test_tensors_from_a_trainer_give_a_fresh_engines_answers(weights):
    def answer(llm):
        return llm.generate(PROMPT, max_tokens=8, seed=0, logprobs=2)

    settings = {"device": "cpu", "quantization": "int8", "show_progress": False}
    (_, first), (second, second_folder) = weights["first"], weights["second"]
    with despina.LLM(second_folder, **settings) as fresh:
        expected = answer(fresh)
    with despina.LLM(first, **settings) as llm:
        assert answer(llm) != expected
        with pytest.raises(despina.InvalidRequest, match="lack"):
            llm.update_weights({"lm_head.weight": second.lm_head.weight})
        llm.update_weights(second.named_parameters())
        assert answer(llm) == expected
        with pytest.raises(despina.InvalidRequest, match="--enable-sleep-mode"):
            llm.sleep()


@pytest.mark.gpu
def test_sleep_gives_the_gpus_memory_back(weights):
    settings = {"enable_sleep_mode": True, "kv_cache_memory_bytes": 2**33}
    with despina.LLM(weights["first"][1], device="cuda", **settings) as llm:
        expected, free = llm.generate(PROMPT, max_tokens=8, seed=0), torch.cuda.mem_get_info()[0]
        llm.sleep()
        assert torch.cuda.mem_get_info()[0] - free >= 2**33
        llm.wake_up()
        assert llm.generate(PROMPT, max_tokens=8, seed=0) == expected
