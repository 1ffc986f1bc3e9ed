"""MTP layers, EAGLE-3 heads and draft models: what they draft, and that answers stay the same."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from checkpoints import (
    QWEN_HYBRID,
    SMOLLM,
    random_checkpoint,
    random_model,
    write_bpe_tokenizer,
)
from clients import openai_client
from drafters import Eagle3, Mtp
from engines import run
from families import (
    DEVICES,
    assert_same_logprobs,
    check_handoff,
    check_ranks,
    prompt_of,
    queued_ahead,
)
from msgspec.structs import replace
from servers import running_server

from despina.cluster.config.options import read_engine_options
from despina.cluster.config.tables import read_table
from despina.engine.schedule.grammar import Compiler
from despina.protocol.attachments import TokenizerSpec
from despina.protocol.generation import GenerateRequest, Sampling
from despina.protocol.speculation import SpeculativeConfig, read_speculative_config

FIXED = {"num_speculative_tokens": 3, "adaptive": False}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
LATENT = {"q_lora_rank": 48, "kv_lora_rank": 64, "qk_rope_head_dim": 8, "v_head_dim": 32}
WITH_MTP = {
    "qwen3_5_text": QWEN_HYBRID,
    "glm4_moe_lite": EXPERTS | LATENT | {"qk_nope_head_dim": 24, "num_key_value_heads": 4},
}
WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"] * 3}
# So hot that the noise, which a drafter shares, settles about half of the tokens.
HOT = Sampling(max_tokens=70, seed=0, temperature=1.5, logprobs=20, frequency_penalty=0.1)


@pytest.fixture(scope="module", params=["original", "speculators", *WITH_MTP, "draft_model"])
def pair(request, tmp_path_factory):
    """A target in `transformers`, its folder, a speculative_config, and the drafter if a head."""
    kind, folder = request.param, tmp_path_factory.mktemp("target")
    model_type = kind if kind in WITH_MTP else "ministral"
    fields = WITH_MTP.get(kind) or WINDOWS | {"num_hidden_layers": 6, "head_dim": 16}
    (target := random_model(model_type, **fields)).save_pretrained(folder)
    if kind in WITH_MTP:
        head, config = Mtp(target, folder, kind, fields), {"method": "mtp"}
    elif kind == "draft_model":
        sizes = {"vocab_size": 330, "hidden_size": 32, "num_key_value_heads": 4}
        head, config = None, {"model": str(random_checkpoint(folder / "small", "qwen2", **sizes))}
    else:
        is_original = kind == "original"
        options = {} if is_original else {"norm_before_residual": True, "norm_before_fc": True}
        ids = torch.randperm(320)[:250].sort().values
        head = Eagle3(target, ids, [2, 3, 3] if is_original else [0, 1, 5], **options)
        config = {"model": str(head.save(folder / "head", kind))}
    return SimpleNamespace(target=target, folder=folder, config=config | FIXED, head=head)


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_drafts_are_those_of_the_definition(pair, device):
    engine, steps = queued_ahead(pair.folder, pair.config, device)
    assert not engine.info.warnings
    prompt = prompt_of(70)
    (output,) = run(engine, [GenerateRequest(prompt, Sampling(max_tokens=14, temperature=0))])
    tokens, length, same = prompt + output.token_ids, len(prompt), []
    for result in (each() for step, each in steps if len(step.sampled)):
        length += 1 + int(result.accepted.cumprod().sum())
        if result.drafts.size and pair.head:
            same.append(
                result.drafts[:, 0].tolist() == pair.head.drafts(pair.target, tokens[:length], 3)
            )
        elif result.drafts.size:
            small = random_model("qwen2", vocab_size=330, hidden_size=32, num_key_value_heads=4)
            asked = {
                "max_new_tokens": 3,
                "suppress_tokens": [*range(320, 330)],
                "eos_token_id": None,
            }
            wanted = small.generate(torch.tensor([tokens[:length]]), **asked)[0, length:]
            same.append(result.drafts[:, 0].tolist() == wanted.tolist())
    assert len(same) >= 6 and sum(same) >= (1 if device == "cpu" else 0.7) * len(same)


@pytest.mark.parametrize("device", DEVICES)
def test_answers_stay_the_same_through_prefix_hits_and_preemption(pair, device):
    prompts = [prompt_of(60) + prompt_of(seed + 1, seed) for seed in range(5)]
    requests = [
        GenerateRequest(x, replace(HOT, seed=at), 1 + at % 2) for at, x in enumerate(prompts)
    ]
    small = {"kv_cache_tokens": 256, "max_seq_len": 160}
    engine, steps = queued_ahead(pair.folder, pair.config, device, **small)
    outputs, stats = run(engine, requests), engine.scheduler.stats
    assert 0.1 < stats.accepted_draft_tokens / stats.draft_tokens < 0.9
    assert stats.preemptions and any(x.drafts and x.drafts.assumed.any() for x, _ in steps)
    each_sample = [x.prompt for x in requests for _ in range(x.num_samples)]
    assert_same_logprobs(pair.target, each_sample, outputs, engine.info.kernels)
    engine, _ = queued_ahead(pair.folder, pair.config, device)
    again = [run(engine, [GenerateRequest(prompt_of(140), HOT)])[0] for _ in range(2)]
    assert_same_logprobs(pair.target, [prompt_of(140)] * 2, again, engine.info.kernels)
    assert engine.scheduler.stats.reused_blocks
    if device == "cpu":
        assert outputs == run(queued_ahead(pair.folder, None, **small)[0], requests)


def test_two_ranks_and_a_hand_off(pair):
    stats = check_ranks(pair.target, pair.folder, speculative_config=pair.config)
    assert stats.accepted_draft_tokens
    check_handoff(pair.target, pair.folder, speculative_config=pair.config)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["ngram", "draft_model", None])
def test_a_grammar_holds_while_steps_are_queued_ahead(small, method, device):
    config = method and {"method": method, "model": str(small.folder)} | FIXED
    engine, steps = queued_ahead(small.folder, config, device)
    text = (small.folder / "tokenizer.json").read_text()
    words = {
        number: word.replace("Ġ", " ")
        for word, number in json.loads(text)["model"]["vocab"].items()
    }
    pattern = "([ab][cd][ae][bf]){12}"
    matcher = Compiler(323).submit(f"start: /{pattern}/", TokenizerSpec(b"", text, [2])).result()
    sampling = Sampling(max_tokens=99, seed=0, logit_bias=dict.fromkeys(range(3, 9), 9))
    outputs = run(engine, [GenerateRequest([5], sampling, 3)], matcher=matcher)
    for output in outputs:
        assert re.fullmatch(pattern, "".join(map(words.get, output.token_ids)))
    stats = engine.scheduler.stats
    assert not method or 0 < stats.accepted_draft_tokens < stats.draft_tokens
    # Each sample's last token was not known when the step after it was launched.
    assert method or sum(len(step.sampled) for step, _ in steps) == stats.generated_tokens + 3


def test_a_head_that_is_trained_for_a_real_model_saves_steps(tmp_path):
    import expected

    target, prompt = expected.model(None), expected.tokenizer().encode("Why is the sky blue?\n")
    tokens = prompt + expected.greedy_ids(prompt, 40)
    torch.manual_seed(0)
    head = Eagle3(target, torch.tensor(tokens).unique(), [2, 15, 27])
    with torch.enable_grad():
        head.train_on(target, torch.tensor([tokens]), steps=25)
    config = json.dumps(
        {"method": "eagle3", "model": str(head.save(tmp_path / "head", "original"))} | FIXED
    )
    flags = f"--speculative-config={config}", "--dtype=float32", "--max-seq-len=256"
    with running_server(SMOLLM, *flags) as server:
        asked = {"model": SMOLLM, "prompt": prompt, "max_tokens": 40, "temperature": 0}
        text = openai_client(server).completions.create(**asked).choices[0].text
        assert server.metric("despina_accepted_draft_tokens_total") >= 20
    assert text == expected.greedy_text(prompt, 40)


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ({"method": "mtp"}, "knows no MTP layer of qwen2"),
        ({"decoding_type": "Medusa"}, "must be ngram, mtp, eagle3 or draft_model, not 'Medusa'"),
        ({"method": "eagle3"}, "eagle3 needs a model"),
        ({"model": "/absent"}, "/absent/config.json"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
    ],
)
def test_what_cannot_draft_is_warned_about(small, config, warning):
    engine, _ = queued_ahead(small.folder, config)
    (said,) = engine.info.warnings
    assert (
        said.startswith("Speculation is off.") and warning in said and not engine.info.speculation
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_checkpoint_without_its_mtp_tensors_is_served(tmp_path, device):
    write_bpe_tokenizer(random_checkpoint(tmp_path, "qwen3_5_text", **QWEN_HYBRID), 320)
    engine, _ = queued_ahead(tmp_path, {"method": "qwen3_5_mtp"}, device)
    assert "The drafter cannot be loaded" in engine.info.warnings[0]
    assert len(run(engine, [GenerateRequest([5], Sampling(max_tokens=3))])[0].token_ids) == 3


def test_tensorrt_llms_spelling(tmp_path):
    (path := tmp_path / "config.yaml").write_text(
        "speculative_config:\n  decoding_type: Eagle3\n  max_draft_len: 40\n"
        "  speculative_model_dir: a/b\n  eagle3_one_model: true\n"
    )
    given, warnings = read_engine_options(read_table(path)).engine["speculative_config"], []
    assert read_speculative_config(given, warnings) == SpeculativeConfig("eagle3", "a/b", None, 15)
    assert "eagle3_one_model" in warnings[0] and "lowered to 15" in warnings[1]
