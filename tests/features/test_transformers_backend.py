"""Architectures that run through their definition in `transformers`."""

import copy

import numpy as np
import pytest
import torch
from checkpoints import random_checkpoint, random_model, write_bpe_tokenizer
from clusters import SMALL_PROMPT, cluster_file, complete
from engines import engine_for, run
from servers import running_server

import despina
from despina.protocol.attachments import Embeddings
from despina.protocol.generation import GenerateRequest, Sampling

WINDOW = {"sliding_window": 20, "head_dim": 16, "pad_token_id": 0}
# The family has no LongRoPE.
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
SINKS = {"num_local_experts": 4, "head_dim": 16, "rope_scaling": LONG_ROPE}
ARCHITECTURES = {
    "gemma": {"head_dim": 32},
    "gemma2": WINDOW | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "cohere2": WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi": {},
    "phi3": {"pad_token_id": 0, "sliding_window": 30},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {},
    "gpt_neox": {"num_key_value_heads": 4},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "llama": {"hidden_act": "gelu"},
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_match_transformers(name, device, tmp_path):
    model = random_model(name, **ARCHITECTURES[name])
    model.save_pretrained(tmp_path)
    model.set_attn_implementation("eager")  # The others leave out Gemma 2's cap.
    dtype = "float16" if device == "cuda" else "auto"
    engine = engine_for(tmp_path, device, dtype=dtype, max_num_tokens=48, max_batch_size=4)
    assert "through its definition in transformers. That is slower" in engine.info.warnings[0]

    random, words = np.random.default_rng(0), model.get_input_embeddings()
    prompts = [random.integers(3, 320, length).tolist() for length in (150, 1, 37)]
    asked = {"logprobs": 0, "prompt_logprobs": 0, "logits": True, "prompt_logits": True}
    requests = [GenerateRequest(x, Sampling(max_tokens=12, seed=0, **asked)) for x in prompts]
    rows = words(torch.tensor(prompts[-1])).numpy()
    requests[-1] = GenerateRequest(
        list(range(320, 357)),
        requests[-1].sampling,
        embeddings=Embeddings(b"table", 37, "float32", rows.tobytes()),
    )
    for prompt, output in zip(prompts, run(engine, requests), strict=True):
        wanted = model(torch.tensor([prompt + output.token_ids])).logits[0, :-1].numpy()
        found = [np.frombuffer(x.logits, "f") for x in output.prompt_logprobs + output.logprobs]
        errors = np.abs(found - wanted).max(1)
        if device == "cpu":
            assert errors.max() < 2e-4
            continue
        # Not the worst: in 16 bits, a token may go to another expert where two are nearly tied.
        narrow = copy.deepcopy(model).to(device, torch.float16)
        theirs = narrow(torch.tensor([prompt + output.token_ids], device=device)).logits[0, :-1]
        own_errors = np.abs(theirs.float().cpu().numpy() - wanted).max(1)
        assert np.quantile(errors, 0.9) < 2 * np.quantile(own_errors, 0.9)


@pytest.mark.filterwarnings("ignore:despina has no code")
def test_such_a_model_hands_off_its_kv(tmp_path):
    write_bpe_tokenizer(random_checkpoint(tmp_path / "model", "gpt_bigcode"), 320)
    with running_server(cluster_file(tmp_path, tmp_path / "model")) as server:
        handed = complete(server, SMALL_PROMPT, 8)
        assert server.metric("despina_worker_prompt_tokens_total", worker="generation-0") == 1
    with despina.LLM(tmp_path / "model", device="cpu") as llm:
        assert handed[0][0][0] == llm.generate(SMALL_PROMPT, max_tokens=8, temperature=0)[0].text


def test_gpt2_gives_the_text_of_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, prompts = "openai-community/gpt2", ["The meaning of life is", "In 1969, astronauts"]
    with pytest.warns(match="no code for gpt2"), despina.LLM(name, device="cpu") as llm:
        results = llm.generate(prompts, max_tokens=20, temperature=0)
    tokenizer, model = (x.from_pretrained(name) for x in (AutoTokenizer, AutoModelForCausalLM))
    for prompt, result in zip(prompts, results, strict=True):
        made = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=20)
        assert prompt + result.text == tokenizer.decode(made[0])


@pytest.mark.parametrize(
    ("name", "config", "settings", "reason"),
    [
        ("gpt_oss", SINKS, {}, "it has attention sinks"),
        ("mamba", {}, {}, "has no attention|layers of the type"),
        ("bloom", {}, {}, "does not let the attention be replaced"),
        ("bert", {}, {}, "gave other logits than by itself"),
        ("phi", {}, {"tp_size": 2}, "no tensor parallelism for this model"),
        ("phi", {}, {"quantization": "int8"}, "Leave --quantization out"),
    ],
)
def test_what_cannot_work_is_refused(name, config, settings, reason, tmp_path):
    with pytest.raises(despina.StartupError, match=reason):
        engine_for(random_checkpoint(tmp_path, name, **config), **settings)
