"""Gemma, whose layers have windows of their own."""

import json

import pytest
from checkpoints import SMALL, random_checkpoint, random_model
from engines import run
from families import (
    DEVICES,
    check_cache,
    check_handoff,
    check_logprobs,
    check_lora,
    check_ranks,
    check_update,
    prompt_of,
    queued_ahead,
)
from safetensors.torch import load_file, save_file

from despina.errors import StartupError
from despina.models.config import read_config
from despina.protocol.generation import GenerateRequest, Sampling

GEMMA3 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 40,
    "head_dim": 16,
    "query_pre_attn_scalar": 49,
    "final_logit_softcapping": 4.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "pad_token_id": 0,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 40,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 4.0,
    "rms_norm_eps": 0.01,
    "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 0,
}
SHARED_KV = {
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
}
EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
VARIANTS = {
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4-small": ("gemma4_text", GEMMA4 | SHARED_KV),
    "gemma4-mixture": ("gemma4_text", GEMMA4 | EXPERTS | KEYS_AS_VALUES),
}
DENSE = ["gemma3", "gemma4-small"]  # In 16 bits, a near tie between experts could go either way.


@pytest.fixture(scope="module", params=VARIANTS)
def gemma(request, tmp_path_factory):
    model_type, config = VARIANTS[request.param]
    model, folder = random_model(model_type, **config), tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_logprobs_match_transformers(gemma, kernels, monkeypatch):
    check_logprobs(*gemma, kernels, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("gemma", DENSE, indirect=True)
def test_logprobs_on_a_gpu(gemma, monkeypatch):
    check_logprobs(*gemma, "cuda", monkeypatch)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("gemma", DENSE, indirect=True)
def test_prefix_hits_and_preemption(gemma, device):
    assert check_cache(*gemma, device) > 0


def test_lora(gemma):
    check_lora(*gemma, ["q_proj", "k_proj", "o_proj", "up_proj", "down_proj"])


def test_new_weights(gemma):
    check_update(*gemma)


def test_two_ranks(gemma):
    check_ranks(*gemma)


def test_a_handoff(gemma):
    check_handoff(*gemma)


def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, monkeypatch):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 28, "patch_size": 14}
    vision = sizes | {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(text_config=SMALL | GEMMA3, vision_config=vision, mm_tokens_per_image=4)
    model = Gemma3ForConditionalGeneration(config).eval()
    model.config.text_config.final_logit_softcapping = None  # This class would not apply it.
    model.save_pretrained(tmp_path)
    check_logprobs(model, tmp_path, "cpu", monkeypatch)


def test_gemma4_unified(tmp_path, monkeypatch):
    config = {name: x for name, x in GEMMA4.items() if "per_layer" not in name}
    model = random_model("gemma4_unified_text", **config | KEYS_AS_VALUES)
    model.save_pretrained(tmp_path)
    check_logprobs(model, tmp_path, "cpu", monkeypatch)


def test_gemma4_as_it_is_published(tmp_path, monkeypatch):
    """It is multimodal, says `global_head_dim`, and stores weights that sharing leaves unused."""
    model = random_model("gemma4_text", **(text := GEMMA4 | SHARED_KV | KEYS_AS_VALUES))
    model.save_pretrained(tmp_path)
    config = {
        "model_type": "gemma4",
        "text_config": SMALL | text | {"use_bidirectional_attention": "vision"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    stored = load_file(tmp_path / "model.safetensors")
    stored["model.layers.2.self_attn.k_proj.weight"] = (
        stored["model.layers.0.self_attn.k_proj.weight"] * 2
    )
    renamed = {name.replace("model.", "model.language_model.", 1): x for name, x in stored.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    check_logprobs(model, tmp_path, "cpu", monkeypatch)


def test_a_gemma4_that_cannot_run_is_refused(tmp_path):
    config = SMALL | GEMMA4 | {"model_type": "gemma4_text", "hidden_activation": "relu"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="layers with different heads"):
        read_config(tmp_path)


def test_as_a_draft_model_it_shares_its_own_kv_and_draws_the_same_noise(tmp_path):
    folder = random_checkpoint(tmp_path, "gemma4_text", **GEMMA4 | SHARED_KV)
    target = random_checkpoint(tmp_path / "target", "llama")
    engine, steps = queued_ahead(target, {"model": str(folder), "adaptive": False})
    prompt, sampling = prompt_of(40), Sampling(max_tokens=3, seed=0)
    (output,) = run(engine, [GenerateRequest(prompt, sampling)])
    request = GenerateRequest(prompt + output.token_ids[:1], sampling)
    (own,) = run(queued_ahead(folder, None)[0], [request])
    assert steps[0][1]().drafts.ravel().tolist() == own.token_ids
