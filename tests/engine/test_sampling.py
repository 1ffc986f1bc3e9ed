"""What the engine samples, against exact distributions and `transformers`' processors."""

import numpy as np
import pytest
import torch
from checkpoints import random_model
from engines import engine_for, run
from scipy import stats
from transformers.generation import logits_process as processors

from despina.protocol.generation import GenerateRequest, Sampling

PROMPT = [5, 9, 200, 9, 31]


@pytest.fixture(scope="module")
def model():
    return random_model("llama", initializer_range=0.25)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def engine(request, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    model.save_pretrained(folder)
    dtype = "float16" if request.param == "cuda" else "auto"
    limits = {"max_batch_size": 64, "max_num_tokens": 64, "kv_cache_tokens": 8192}
    return engine_for(folder, request.param, dtype=dtype, **limits)


def generate(engine, num_samples=1, **options):
    return run(engine, [GenerateRequest(PROMPT, Sampling(**options), num_samples)])


def greedy(engine, **options):
    return generate(engine, **{"temperature": 0, "max_tokens": 20} | options)[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 2.0, "top_k": 12},
        {"top_p": 0.6},
        {"min_p": 0.1},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.7, "min_p": 0.02},
    ],
    ids=str,
)
def test_tokens_follow_the_exact_distribution(engine, model, options):
    warpers = {
        "temperature": processors.TemperatureLogitsWarper,
        "top_k": processors.TopKLogitsWarper,
        "top_p": processors.TopPLogitsWarper,
        "min_p": processors.MinPLogitsWarper,
    }
    scores = model(torch.tensor([PROMPT])).logits[:, -1]
    for name, value in options.items():
        scores = warpers[name](value)(None, scores)
    outputs = generate(engine, 6000, max_tokens=1, seed=3, **options)
    counts = np.bincount([output.token_ids[0] for output in outputs], minlength=320)
    expected = scores[0].double().softmax(0).numpy() * len(outputs)
    assert not counts[expected == 0].any()
    common = expected >= 10
    bins = [np.append(each[common], each[~common].sum() + 1) for each in (counts, expected)]
    assert stats.chisquare(*bins).pvalue > 0.001


def test_a_seed_repeats_and_no_seed_varies(engine):
    def texts(**options):
        return [output.token_ids for output in generate(engine, 3, max_tokens=12, **options)]

    assert texts(seed=7) == texts(seed=7)
    assert texts(seed=7)[1] == texts(seed=8)[0]
    assert len({tuple(each) for each in texts() + texts()}) == 6


def test_samples_share_one_prefill(engine):
    prompt, before = list(range(100, 250)), engine.scheduler.stats.prompt_tokens
    outputs = run(engine, [GenerateRequest(prompt, Sampling(max_tokens=9, temperature=0), 4)])
    assert engine.scheduler.stats.prompt_tokens - before == len(prompt) + 3
    assert all(output.token_ids == outputs[0].token_ids for output in outputs)


@pytest.mark.parametrize(
    "penalties",
    [
        {"repetition_penalty": 1.8},
        {"presence_penalty": -2.5},
        {"frequency_penalty": -1.0},
        {"repetition_penalty": 0.6, "presence_penalty": 0.5, "frequency_penalty": 0.7},
    ],
    ids=str,
)
def test_penalties(engine, model, penalties):
    output = greedy(engine, **penalties).token_ids
    assert output != greedy(engine).token_ids
    all_logits = model(torch.tensor([PROMPT + output])).logits[0, len(PROMPT) - 1 :]
    repetition = processors.RepetitionPenaltyLogitsProcessor(
        penalties.get("repetition_penalty", 1.0)
    )
    for step, token in enumerate(output):
        logits = repetition(torch.tensor([PROMPT + output[:step]]), all_logits[None, step])[0]
        uses = torch.tensor(np.bincount(np.array(output[:step], int), minlength=320))
        logits -= uses * penalties.get("frequency_penalty", 0)
        logits -= (uses > 0) * penalties.get("presence_penalty", 0)
        assert logits[token] >= logits.max() - 0.05


def test_bias_bans_and_minimum_length(engine):
    plain = greedy(engine).token_ids
    assert greedy(engine, logit_bias={7: 100}).token_ids == [7] * 20
    assert plain[0] not in greedy(engine, logit_bias={plain[0]: -np.inf}).token_ids
    banned = greedy(engine, bad_sequences=[plain[2:5], [PROMPT[0], plain[0]]]).token_ids
    assert banned[:4] == plain[:4] and banned[4] != plain[4]
    eager = greedy(engine, logit_bias={7: 100}, end_token_ids=[7], min_tokens=5)
    assert (eager.token_ids.index(7), len(eager.token_ids), eager.finish_reason) == (5, 6, "end")


def test_nothing_follows_a_stop(engine):
    plain = greedy(engine).token_ids
    stopped = greedy(engine, stop_sequences=[[PROMPT[-1], plain[0]], plain[3:6]], logprobs=0)
    assert (stopped.token_ids, stopped.finish_reason) == (plain[:6], "stop")
    assert len(stopped.logprobs) == 6


def test_logprobs_come_before_any_setting(engine):
    (biased,) = greedy(engine, max_tokens=1, logit_bias={7: 100}, logprobs=3).logprobs
    (plain,) = greedy(engine, max_tokens=1, logprobs=3).logprobs
    assert dict(biased.top) == pytest.approx(dict(plain.top), abs=0.02)
    assert biased.value < plain.value
