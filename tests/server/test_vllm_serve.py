"""A vLLM launch script and its clients, against `despina vllm serve` through its shim."""

import json
import shutil

import pytest
from clients import openai_client
from openai import BadRequestError
from servers import despina, running_server

PROMPT = "Once upon a time"


@pytest.fixture(scope="module")
def server(tiny_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    model = shutil.copytree(tiny_checkpoint, folder / "model")
    (model / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 6}))
    assert despina("shims", folder / "bin").returncode == 0
    line = """--served-model-name first second --host 127.0.0.1 --port 0 --device cpu
        --enforce-eager --hf-overrides.max_position_embeddings 1K --kv-cache-memory-bytes 4M"""
    with running_server(
        "serve", model, *line.split(), command=None, program=[folder / "bin/vllm"]
    ) as running:
        yield running


def complete(server, prompt=PROMPT, **fields):
    return openai_client(server).completions.create(model="first", prompt=prompt, extra_body=fields)


def test_the_flags_reach_the_engine(server):
    assert "no effect here: --enforce-eager." in server.output()
    assert "Up to 1,024 tokens a sequence" in server.output()
    assert "in a KV cache of 5,4" in server.output()  # A token takes 768 bytes.
    assert (server.grpc, server.metrics) == (None, None)


def test_it_answers_to_each_name_with_the_first(server):
    client = openai_client(server)
    assert [each.id for each in client.models.list()] == ["first", "second"]
    assert client.completions.create(model="second", prompt=PROMPT).model == "first"


def test_the_checkpoint_gives_the_defaults(server, tiny_server):
    greedy = complete(tiny_server, temperature=0, max_tokens=6).choices[0].text
    assert complete(server).choices[0].text == greedy
    own = complete(server, top_k=-1, max_tokens=9, seed=1, ignore_eos=True)
    assert own.usage.completion_tokens == 9 and not own.choices[0].text.startswith(greedy)
    assert complete(server, use_beam_search=True, best_of=2).usage.completion_tokens == 6


def test_only_the_same_salt_shares_a_prefix(server):
    def reuses(**fields):
        before = server.metric("despina_prompt_tokens_total")
        complete(server, list(range(100, 200)), **fields)
        return server.metric("despina_prompt_tokens_total") - before < 100

    salts = [None, "a", "b", "a", None]
    assert [reuses(cache_salt=each) for each in salts] == [False, False, False, True, True]


@pytest.mark.parametrize("fields", [{"priority": 2**31}, {"cache_salt": ""}])
def test_a_value_out_of_range(server, fields):
    with pytest.raises(BadRequestError, match=f"{min(fields)} must be"):
        complete(server, **fields)
