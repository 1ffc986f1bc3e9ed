"""Logits, beams, embeddings, adapters, grammars and speculation, on each kind of engine."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import despina

PROMPT = np.random.default_rng(0).integers(3, 323, 90).tolist()
ENGINES = {
    "cpu": {"device": "cpu"},
    "cpu, two ranks": {"device": "cpu", "tp_size": 2},
    "cuda": {"device": "cuda", "dtype": "float16"},
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.gpu] * (name == "cuda")) for name in ENGINES],
)
def engine(request, small):
    sizes = {"max_num_tokens": 48, "max_batch_size": 16, "kv_cache_tokens": 1024}
    settings = ENGINES[request.param] | sizes | {"adapters": small.adapters, "speculate": True}
    with despina.LLM(small.folder, show_progress=False, **settings) as llm:
        exact = request.param != "cuda"
        yield SimpleNamespace(llm=llm, exact=exact, tolerance=2e-4 if exact else 0.04)


def logits_of(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0].numpy()


def assert_logits(result, wanted, tolerance):
    """`wanted` is for the prompt and all of the output."""
    length = len(wanted) - len(result.token_ids)
    np.testing.assert_allclose(result.prompt_logits, wanted[:length], atol=tolerance)
    np.testing.assert_allclose(result.logits, wanted[length - 1 : -1], atol=tolerance)


def together(llm, calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(lambda options: llm.generate(**options), calls))


WITH_LOGITS = {"max_tokens": 20, "seed": 1, "ignore_eos": True, "logits": True}
WITH_LOGITS["prompt_logits"] = True


def test_adapters_share_a_batch_and_match_peft(engine, small):
    names = [None, "some", "all", None, "mixed", "all"]
    calls = [{"prompt": PROMPT, "adapter": name, **WITH_LOGITS} for name in names]
    for name, (result,) in zip(names, together(engine.llm, calls), strict=True):
        wanted = logits_of(small.adapted.get(name, small.model), PROMPT + result.token_ids)
        assert_logits(result, wanted, engine.tolerance)
    for name in names:  # Now the cache holds the prompt, once for each adapter.
        (result,) = engine.llm.generate(PROMPT, adapter=name, max_tokens=1, logits=True)
        wanted = logits_of(small.adapted.get(name, small.model), PROMPT)[-1:]
        np.testing.assert_allclose(result.logits, wanted, atol=engine.tolerance)


def test_embeddings_match_and_tables_are_never_confused(engine, small):
    words = small.model.get_input_embeddings().weight
    prompt = [5, *range(323, 393), 7, 323, 9]
    for seed in (0, 1, 0):
        table = (torch.randn(70, 64, generator=torch.manual_seed(seed)) * 0.1).half()
        options = {"prompt_embedding_table": table.numpy(), "repetition_penalty": 1.2}
        (cached,) = engine.llm.generate(prompt, **options | WITH_LOGITS | {"prompt_logits": None})
        (scored,) = engine.llm.generate(prompt, **options, **WITH_LOGITS)
        for result in (cached, scored):
            embeddings = torch.cat([words, table.float()])[prompt + result.token_ids]
            wanted = small.model(inputs_embeds=embeddings[None]).logits[0].numpy()
            np.testing.assert_allclose(result.logits, wanted[-21:-1], atol=engine.tolerance)
        assert_logits(scored, wanted, engine.tolerance)


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize(("length_penalty", "repetition_penalty"), [(0, 1), (1, 1), (2, 1.5)])
def test_beams_match(engine, small, early_stopping, length_penalty, repetition_penalty):
    # Likely tokens end a beam, so that beams end at different lengths.
    greedy = small.model.generate(torch.tensor([PROMPT]), max_new_tokens=30, do_sample=False)
    ends = sorted({2, *greedy[0, [-25, -12, -3]].tolist()})
    shared = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    shared["repetition_penalty"] = repetition_penalty
    theirs = small.model.generate(
        torch.tensor([PROMPT]),
        **{"num_beams": 4, "num_return_sequences": 3, "max_new_tokens": 45, "min_new_tokens": 2},
        **{"eos_token_id": ends, "pad_token_id": -1, "do_sample": False},
        **shared | {"repetition_penalty": float(repetition_penalty)},
        return_dict_in_generate=True,
        output_scores=True,
    )
    search = {"prompt": PROMPT, "use_beam_search": True, "best_of": 4, "n": 3, "logprobs": 0}
    search |= {"max_tokens": 45, "min_tokens": 2, "stop_token_ids": ends, **shared}
    ours, _ = together(engine.llm, [search, {"prompt": PROMPT[:9], "max_tokens": 30}])
    scores = [sum(x.value for x in r.logprobs) / len(r.token_ids) ** length_penalty for r in ours]
    assert scores == sorted(scores, reverse=True)
    if engine.exact:
        wanted = [[x for x in row[len(PROMPT) :] if x >= 0] for row in theirs.sequences.tolist()]
        assert [each.token_ids for each in ours] == wanted
        assert scores == pytest.approx(theirs.sequences_scores.tolist(), abs=1e-3)
    else:  # Rounding may change which of two close beams is kept.
        assert scores[0] == pytest.approx(theirs.sequences_scores[0].item(), rel=0.05)


def test_grammars_hold_beside_plain_requests(engine):
    patterns = [r"( ab| cd){3} x[a-f]", r"[a-z]{5,9}", r"q( [a-c][a-z]){1,40} z"]
    calls = [
        {"prompt": PROMPT, "guided_regex": each, "n": 3, "max_tokens": 300} for each in patterns
    ]
    *constrained, (plain,) = together(engine.llm, [*calls, {"prompt": PROMPT, **WITH_LOGITS}])
    for pattern, results in zip(patterns, constrained, strict=True):
        for each in results:
            assert re.fullmatch(pattern, each.text) and each.finish_reason == "stop"
    assert len(plain.token_ids) == 20


def test_draft_tokens_have_the_logits_of_the_model(engine, small):
    """With two tokens to choose from, lookups always match, and are right half of the time."""
    options = WITH_LOGITS | {"max_tokens": 150, "logit_bias": {7: 50, 8: 50}, "temperature": 5}
    (result,) = engine.llm.generate(PROMPT, **options)
    assert_logits(result, logits_of(small.model, PROMPT + result.token_ids), engine.tolerance)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_beam_search": True, "best_of": 65}, "best_of must be from 1, the number"),
        ({"use_beam_search": True, "top_p": 0.5}, "top_p is not supported with use_beam_search"),
        ({"best_of": 3}, "best_of is not supported without use_beam_search"),
        ({"use_beam_search": True, "guided_regex": "a"}, "guided_regex cannot be combined with"),
        ({"adapter": "other"}, "adapter 'other' is not among"),
        ({"prompt_embedding_table": np.ones((2, 63))}, "takes rows of 64"),
        ({"prompt_embedding_table": np.full((2, 64), np.nan)}, "not finite"),
        ({"logits": True, "n": 1000}, "logits asks for 934000 positions"),
        ({"guided_regex": "a", "logit_bias": {3: -np.inf}}, "The grammar allows no token"),
        # Where all tokens are ruled out, a greedy choice is the first, which is a space.
        ({"guided_regex": " ", "logit_bias": {0: -np.inf}, "temperature": 0}, "allows no token"),
        ({"guided_regex": "a ", "bad_words": ["a "], "temperature": 0}, "allows no token"),
    ],
)
def test_refusals(engine, options, message):
    with pytest.raises(despina.InvalidRequest, match=message):
        engine.llm.generate(PROMPT, **options)
