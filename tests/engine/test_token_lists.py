"""Long lists of biases, bans and endings cost an engine the same for one sample as for many."""

import sys

import numpy as np
import pytest
import torch
from checkpoints import random_checkpoint
from engines import engine_for, run

from despina.engine.schedule.rules import rules_of
from despina.kernels.reference import edit_logits
from despina.kernels.sampling import SETTINGS
from despina.protocol.attachments import Beams
from despina.protocol.generation import GenerateRequest, Sampling

TOKENS = range(1000, 4000)
LISTS = {
    "logit_bias": dict.fromkeys(TOKENS, -1.0),
    "bad_sequences": [[token, 5] for token in TOKENS],
    "stop_sequences": [[token, 6, 7] for token in TOKENS],
    "end_token_ids": [*TOKENS],
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = random_checkpoint(tmp_path_factory.mktemp("wide"), "llama", vocab_size=4096)
    return engine_for(folder, max_seq_len=64)


def lines_run(action):
    """How many lines of Python it takes."""
    lines, before = 0, sys.gettrace()

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        action()
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize("beams", [None, Beams(16)])
@pytest.mark.parametrize("name", LISTS)
def test_samples_share_the_work_on_a_list(engine, name, beams):
    def cost(listed):
        sampling = Sampling(max_tokens=4, min_tokens=4, seed=1, **{name: listed})
        return lines_run(lambda: run(engine, [GenerateRequest([1, 2], sampling, 16, beams=beams)]))

    short = dict.fromkeys(TOKENS[:10], -1.0) if name == "logit_bias" else LISTS[name][:10]
    cost(short)
    assert cost(LISTS[name]) - cost(short) < 16 * len(TOKENS)  # Under a line for each sample.


def test_samples_share_the_memory_of_their_rules(engine):
    engine.submit(0, 0, GenerateRequest([1], Sampling(logit_bias=LISTS["logit_bias"]), 16))
    changes = engine.scheduler.schedule().step.changes
    engine.cancel(0)
    assert len(changes.arrivals) > len(changes.rules) == 1
    assert not any(each.sampling.logit_bias for each in changes.arrivals)


def test_a_ban_applies_only_after_its_whole_prefix():
    random = np.random.default_rng(0)
    for _ in range(200):
        words = [random.integers(3, size=random.integers(1, 5)).tolist() for _ in range(3)]
        history = random.integers(3, size=random.integers(1, 5)).tolist()
        rules, settings = rules_of(Sampling(bad_sequences=words), 1), np.zeros(1, SETTINGS)[0]
        settings["repetition_penalty"], settings["num_rules"] = 1, rules.num_rules
        edit_logits(
            logits := torch.zeros(3), torch.tensor(history), settings, torch.from_numpy(rules.words)
        )
        banned = {x[-1] for x in words if len(x) == 1 or history[1 - len(x) :] == x[:-1]}
        assert set(logits.isinf().nonzero().flatten().tolist()) == banned
