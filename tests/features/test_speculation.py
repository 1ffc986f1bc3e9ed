"""Draft tokens change nothing but the number of steps."""

import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from checkpoints import SMOLLM, downloaded, random_checkpoint
from engines import engine_for, run
from families import prompt_of, queued_ahead
from msgspec.structs import replace
from scipy import stats

from despina.engine.schedule.drafting import DraftLength, look_up
from despina.engine.schedule.pacing import StepCost
from despina.engine.startup import Startup
from despina.models.group import Group
from despina.protocol.generation import GenerateRequest, Sampling, SpeculationInfo
from despina.protocol.settings import EngineSettings

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ALLOWED = [7, 8, 9]


def test_the_longest_and_latest_match_is_continued():
    assert look_up(np.int32([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3])) == [4, 5, 6]
    assert look_up(np.int32([2, 3, 4, 5, 2, 3, 6, 7, 8, 2, 3])) == [6, 7]
    assert look_up(np.int32([1, 5, 1, 5, 1, 5])) == [1, 5, 1, 5]
    assert look_up(np.int32([1, 2, 3, 2])) == look_up(np.int32([4])) == []
    assert look_up(np.int32([1, 2, 3, 4, 5, 6, 1, 2]), skipped=1) == [3, 4, 5]


def test_the_number_of_drafts_follows_acceptance_and_load():
    cost = StepCost(least_s=5e-3, row_s=2e-5, pair_s=0, context_s=4e-8, drafter_share=0.06)
    length, random = DraftLength(cost, SpeculationInfo("eagle3", 4)), np.random.default_rng(0)

    def mean_drafts(streams, rate):
        counts = []
        for _ in range(3000):
            counts.append(count := length.choose(streams, 700 * streams, 4096))
            accepted = (random.random((streams, count)) < rate).cumprod(1).sum(1)
            length.record(np.full(streams, count), accepted)
        return np.mean(counts[-500:])

    assert mean_drafts(1, 0.8) == 4
    assert 0 < mean_drafts(1, 0) * (cost.drafter_share + 0.01) < 0.011
    assert mean_drafts(1, 0.8) == 4
    assert 0.9 < mean_drafts(16, 0.3) < 2.1
    assert mean_drafts(1024, 0.7) < 0.02


def test_a_draft_model_pauses_while_it_does_not_pay_and_comes_back():
    shares = {"drafter_share": 0.15, "catch_up_share": 0.12}
    cost = StepCost(least_s=5e-3, row_s=2e-5, pair_s=0, context_s=4e-8, **shares)
    length, random = DraftLength(cost, SpeculationInfo("draft_model", 3)), np.random.default_rng(0)

    def speed_up(streams, rate, answers):
        """Over the last half of the answers, each of 200 steps."""
        load, steps = (streams, 700 * streams, 4096), []
        step_s = cost.decode_s(*load[:2])
        draft_s = 0.15 * step_s + streams * cost.draft_s(*load[:2])
        for step in range(200 * answers):
            if step % 200 == 0:
                has_gap = False
            if has_gap := length.pauses(*load, can_draft=not has_gap):
                steps.append((1, 0.88 * step_s))
                continue
            count = length.choose(*load)
            accepted = (random.random((streams, count)) < rate).cumprod(1).sum(1)
            length.record(np.full(streams, count), accepted)
            steps.append((1 + accepted.mean(), step_s + count * draft_s))
        tokens, seconds = np.sum(steps[len(steps) // 2 :], axis=0)
        return tokens * 0.88 * step_s / seconds

    assert speed_up(1, 0.8, 4) > 1.6
    assert 0.98 < speed_up(1, 0, 10) < 1
    assert speed_up(1, 0.8, 30) > 1.6
    assert 0.97 < speed_up(1024, 0.8, 10) <= 1
    assert speed_up(1, 0.8, 2) > 1.6


def test_a_paused_draft_model_still_reads_prompts_and_changes_no_answer(small, tmp_path):
    config = {"model": str(random_checkpoint(tmp_path, "llama", vocab_size=323))}
    sampling = Sampling(max_tokens=60, temperature=0)
    requests = [GenerateRequest(prompt_of(n), sampling) for n in (20, 70, 130)]
    engine, steps = queued_ahead(small.folder, config)
    assert run(engine, requests) == run(queued_ahead(small.folder, None)[0], requests)
    skipped = [step for step, _ in steps if step.skips_drafter]
    assert len(skipped) > len(steps) / 2
    assert all(step.spans.counts.max() == 1 for step in skipped)
    assert not any(step.drafts and step.drafts.num_next for step in skipped)


def test_a_draft_model_that_pays_never_pauses(small, monkeypatch):
    shares = {"drafter_share": 0.1, "catch_up_share": 0.08}
    cost = StepCost(least_s=5e-3, row_s=2e-5, pair_s=0, context_s=0, **shares)
    monkeypatch.setattr("despina.engine.startup.calibrate", lambda *_: cost)
    engine, steps = queued_ahead(small.folder, {"model": str(small.folder)})
    sampling = Sampling(max_tokens=60, temperature=0)
    run(engine, [GenerateRequest(prompt_of(n), sampling) for n in range(20, 140, 20)])
    counts = engine.scheduler.stats
    assert not any(step.skips_drafter for step, _ in steps)
    assert counts.accepted_draft_tokens == counts.draft_tokens > 0.6 * counts.generated_tokens


def test_a_drafter_never_seems_free_because_the_device_was_busy_at_start(small, tmp_path):
    drafter = random_checkpoint(tmp_path, "llama", vocab_size=323)
    config = {"method": "draft_model", "model": str(drafter)}
    startup = Startup(small.folder, EngineSettings(device="cpu", speculative_config=config))
    runner, is_busy = startup.runner(Group()), True

    def launch(step, masks):
        time.sleep(0.03 * (is_busy and not step.drafts))
        return runner.launch(step, masks)

    engine, is_busy = startup.engine(SimpleNamespace(depth=1, launch=launch)), False
    run(engine, [GenerateRequest([5], Sampling(max_tokens=200, temperature=0))])
    assert 0 < engine.scheduler.stats.draft_tokens < 5


def test_an_edit_gives_the_same_bits_in_fewer_steps():
    from expected import tokenizer

    text = "The quick brown fox jumps over the lazy dog, and then it runs far into the forest. " * 2
    prompt = tokenizer().encode(f"Text: {text}\nThe same text again: The quick")
    samplings = [
        Sampling(max_tokens=30, temperature=0, logprobs=2),
        Sampling(max_tokens=30, temperature=0.7, seed=3, frequency_penalty=0.1),
    ]
    folder, found = downloaded(SMOLLM), []
    for speculate in (False, True):
        engine = engine_for(folder, max_seq_len=256, speculate=speculate)
        outputs = [run(engine, [GenerateRequest(prompt, each)]) for each in samplings]
        found.append((outputs, engine.scheduler.stats.steps))
    assert found[0][0] == found[1][0] and found[1][1] < 0.75 * found[0][1]


@pytest.mark.parametrize("device", DEVICES)
def test_drafts_leave_the_distribution_alone(small, device):
    """Each output is built as the stock BLS builds it, from drafts that are always 7, 7."""
    engine = engine_for(small.folder, device, max_batch_size=64, kv_cache_tokens=8192)
    sampling = Sampling(temperature=2, logit_bias=dict.fromkeys(ALLOWED, 100))
    outputs = [[] for _ in range(2500)]
    while short := [(seed, each) for seed, each in enumerate(outputs) if len(each) < 3]:
        requests = [
            GenerateRequest([5, *each], replace(sampling, seed=seed, max_tokens=3), draft=[7, 7])
            for seed, each in short
        ]
        for (_, each), more in zip(short, run(engine, requests), strict=True):
            assert more.token_ids[:-1] == [7] * (len(more.token_ids) - 1)
            each += more.token_ids
    counted = engine.scheduler.stats
    assert 0 < counted.accepted_draft_tokens < counted.draft_tokens

    triples = list(itertools.product(ALLOWED, repeat=3))
    logits = small.model(torch.tensor([[5, *each] for each in triples])).logits[:, :3, ALLOWED]
    chosen = (logits.double() / 2).softmax(-1).gather(2, torch.tensor(triples)[..., None] - 7)
    counts = [sum(tuple(each[:3]) == triple for each in outputs) for triple in triples]
    assert stats.chisquare(counts, chosen.prod(1)[:, 0] * len(outputs)).pvalue > 0.001


@pytest.mark.parametrize("device", DEVICES)
def test_lookups_go_on_while_they_pay_and_back_off_if_not(small, device):
    engine = engine_for(small.folder, device, speculate=True)
    counted = engine.scheduler.stats
    # Among 30 equally likely tokens, pairs soon recur, and what follows them does not.
    noise = Sampling(
        max_tokens=900, seed=0, temperature=50, logit_bias=dict.fromkeys(range(30), 1e4)
    )
    run(engine, [GenerateRequest([5], noise)])
    assert 0 < counted.draft_tokens < 0.25 * 900
    engine = engine_for(small.folder, device, speculate=True)
    run(engine, [GenerateRequest([5], Sampling(max_tokens=900, logit_bias={7: 100}))])
    assert engine.scheduler.stats.steps < 450
