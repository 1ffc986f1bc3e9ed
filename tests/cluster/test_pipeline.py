"""Pipeline parallelism, against a lone engine and against `transformers`."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from adapters import adapted
from checkpoints import QWEN_HYBRID, random_checkpoint, random_model
from clusters import SMALL_PROMPT, assert_same_as_single, cases, cluster_file, complete, tp
from families import check_ranks
from servers import assert_all_sleep, despina, refusal, running_server, wait_until, web
from transformers import AutoModelForCausalLM

from despina.errors import StartupError

FULL, WINDOW, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
UNLIKE_STAGES = {
    "llama": {"num_hidden_layers": 5, "tie_word_embeddings": True},
    "gemma3_text": {"layer_types": [WINDOW] * 4 + [FULL, WINDOW, FULL], "sliding_window": 20},
    "qwen3_5_text": QWEN_HYBRID | {"layer_types": [RECURRENT, RECURRENT, FULL] * 2 + [FULL] * 2},
}


@pytest.mark.parametrize("model_type", UNLIKE_STAGES)
def test_three_stages_that_keep_different_things(model_type, tmp_path):
    config = UNLIKE_STAGES[model_type]
    layers = {"num_hidden_layers": len(config["layer_types"])} if "layer_types" in config else {}
    (model := random_model(model_type, **config | layers)).save_pretrained(tmp_path)
    check_ranks(model, tmp_path, size=1, stages=3)


def test_more_stages_than_layers_with_attention_are_refused(tmp_path):
    with pytest.raises(StartupError, match="stage 1 would have none"):
        check_ranks(None, random_checkpoint(tmp_path, "qwen3_5_text", **QWEN_HYBRID), 1, stages=2)


@pytest.fixture(scope="module")
def pipeline(qwen, tmp_path_factory):
    config = tmp_path_factory.mktemp("pipeline") / "config.yaml"
    config.write_text(
        "speculative_config: {decoding_type: NGram, max_draft_len: 3, adaptive: false}"
    )
    flags = "--pp_size=2", "--tp_size=2", "--max_num_tokens=64", "--enable-adapter-routes"
    with running_server(qwen, *flags, f"--config={config}", command="trtllm-serve") as server:
        yield server
        server.wait_until_idle()


def test_two_stages_of_two_ranks_answer_as_one_engine_does_and_then_sleep(pipeline, single):
    asked = [(prompt, options) for prompt, options, _ in cases(SMALL_PROMPT[:5], SMALL_PROMPT)]
    asked += [
        (SMALL_PROMPT[:40], {"repetition_penalty": 5, "max_tokens": 20}),
        ([7, 8] * 9, {"logit_bias": {7: 20, 8: 20}, "max_tokens": 40, "temperature": 1, "seed": 0}),
        (SMALL_PROMPT[:9], {"use_beam_search": True, "best_of": 3}),
        (SMALL_PROMPT[3:], {"structured_outputs": {"regex": "(ab|c){4}"}, "max_tokens": 20}),
    ]
    with ThreadPoolExecutor(len(asked)) as threads:
        answers = [*threads.map(lambda each: complete(pipeline, each[0], **each[1]), asked)]
    assert answers == [complete(single, prompt, **options) for prompt, options in asked]
    assert re.fullmatch("(ab|c){4}", answers[-1][0][0][0])
    assert len(pipeline.family()) == 5 and pipeline.metric("despina_accepted_draft_tokens_total")
    assert_all_sleep(pipeline.family(), 3)


def test_an_adapter_covers_all_stages(pipeline, qwen, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(qwen)
    tuned = adapted(model, tmp_path, 0, target_modules=["v_proj", "up_proj"])
    adapter = {"lora_name": "tuned", "lora_path": str(tmp_path)}
    web.post(f"{pipeline.url}/v1/load_lora_adapter", json=adapter).raise_for_status()
    body = {"model": "tuned", "prompt": SMALL_PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}
    (choice,) = web.post(f"{pipeline.url}/v1/completions", json=body, timeout=60).json()["choices"]
    exact = tuned(torch.tensor([SMALL_PROMPT])).logits[0, :-1].log_softmax(-1)
    exact = exact[range(len(exact)), SMALL_PROMPT[1:]].tolist()
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(exact, abs=1e-4)


def test_it_survives_a_killed_rank(pipeline, single, qwen):
    pipeline.rank("engine-0 rank 2").kill()
    wait_until(lambda: "is ready again" in pipeline.output(), 120)
    assert complete(pipeline, [4] * 50, model=qwen.name) == complete(single, [4] * 50)


def test_a_handoff_goes_from_stage_to_stage(qwen, single, tmp_path):
    with running_server(cluster_file(tmp_path, qwen, pipeline_parallel_size=2)) as server:
        assert_same_as_single(server, single, SMALL_PROMPT[:5], SMALL_PROMPT)
    path = cluster_file(tmp_path, qwen, tp(2, pipeline_parallel_size=2))
    assert "the same tensor_parallel_size and pipeline_parallel_size" in refusal(path)
    script = despina("slurm", path).stdout
    assert "--ntasks=5" in script and "context-0: 4 from task 0" in script
