"""A model with recurrent layers, whose states go from the context worker to the generation one."""

import re

import pytest
import torch
import tritonclient.grpc as grpc
from checkpoints import QWEN_HYBRID, random_model, write_bpe_tokenizer
from clients import infer
from clusters import SMALL_PROMPT, cluster_file, complete, tp
from servers import refusal, running_server
from tritonclient.utils import InferenceServerException


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    model = random_model("qwen3_5_text", vocab_size=323, **QWEN_HYBRID)
    model.save_pretrained(folder := tmp_path_factory.mktemp("hybrid"))
    write_bpe_tokenizer(folder, 323)
    return model, folder


@pytest.fixture(scope="module")
def pair(hybrid):
    with running_server(cluster_file(hybrid[1], hybrid[1], max_num_tokens=64)) as server:
        yield server
        server.wait_until_idle()


def test_answers_are_those_of_transformers(hybrid, pair):
    from tokenizers import Tokenizer

    model, folder = hybrid
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts = [SMALL_PROMPT, SMALL_PROMPT, SMALL_PROMPT[:140] + [7] * 30, SMALL_PROMPT[:2], [5]]
    for prompt in prompts:
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
        choices, _ = complete(pair, prompt, 8, n=2)
        assert [text for text, _ in choices] == [
            tokenizer.decode(ids[0, len(prompt) :].tolist())
        ] * 2
    computed = pair.metric("despina_worker_prompt_tokens_total", worker="generation-0")
    assert computed <= 2 * len(prompts) and not pair.metric("despina_handoff_failures_total")


def test_a_grammar(pair):
    pattern = "(ab|c){4}"
    ((text, reason),), _ = complete(
        pair, SMALL_PROMPT[9:], 20, structured_outputs={"regex": pattern}
    )
    assert re.fullmatch(pattern, text) and reason == "stop"


def test_draft_tokens_are_refused(pair):
    given = {"input_ids": [5, 6], "request_output_len": 4, "draft_input_ids": [7]}
    with pytest.raises(InferenceServerException, match="draft_input_ids cannot be verified"):
        infer(pair, grpc, "tensorrt_llm", **given)


def test_what_is_refused_at_start(hybrid, tmp_path):
    unequal = cluster_file(tmp_path, hybrid[1], tp(2), tp(1))
    assert "one tensor_parallel_size" in refusal(unequal)
    assert "2 key heads or groups in its recurrent layers" in refusal(hybrid[1], "--tp-size=4")
