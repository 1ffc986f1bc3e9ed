"""DeepSeek-V3 and the GLM-4 mixtures: latent attention, and grouped routing."""

import json

import pytest
import torch
from checkpoints import random_model
from engines import engine_for
from families import (
    DEVICES,
    check_cache,
    check_handoff,
    check_logprobs,
    check_lora,
    check_ranks,
    check_update,
)
from safetensors.torch import load_file, save_file

from despina.errors import StartupError
from despina.kernels.quantised import FP8, FP8_MAX
from despina.models.lora.reading import read_peft

MIXTURE = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "rms_norm_eps": 0.01,
}
LATENT = MIXTURE | {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
DEEPSEEK = LATENT | {
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e4}
}
VARIANTS = {
    "deepseek_v3": DEEPSEEK | {"attention_bias": True, "n_shared_experts": 2},
    "glm4_moe_lite": LATENT | {"q_lora_rank": None, "rope_interleave": False},
    "glm4_moe": MIXTURE | {"head_dim": 24, "attention_bias": True, "use_qk_norm": True},
}


def saved(model_type, folder, **config):
    model = random_model(model_type, **config)
    model.save_pretrained(folder)
    return model, folder


@pytest.fixture(scope="module", params=VARIANTS)
def family(request, tmp_path_factory):
    return saved(request.param, tmp_path_factory.mktemp(request.param), **VARIANTS[request.param])


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Its layers are dense, since in 16 bits a near tie between experts could go either way."""
    dense = DEEPSEEK | {"first_k_dense_replace": 2}
    return saved("deepseek_v3", tmp_path_factory.mktemp("deepseek"), **dense)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_logprobs_match_transformers(family, kernels, monkeypatch):
    check_logprobs(*family, kernels, monkeypatch)


def test_new_weights(family):
    check_update(*family)


def test_two_stages(deepseek):
    check_ranks(*deepseek, size=1, stages=2)


def test_two_ranks(family):
    check_ranks(*family)


@pytest.mark.parametrize("device", DEVICES)
def test_prefix_hits_and_preemption(deepseek, device):
    assert check_cache(*deepseek, device) > 0


def test_prefix_hits_and_preemption_in_each_family(family):
    assert check_cache(*family) > 0


def test_a_handoff(deepseek):
    check_handoff(*deepseek)


def test_lora_adapts_all_but_the_absorbed_matrix(deepseek, tmp_path):
    from adapters import adapted

    check_lora(*deepseek, ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"])
    adapted(deepseek[0], tmp_path, 0, r=2, target_modules=["kv_b_proj"])
    with pytest.raises(StartupError, match=r"it adapts layers\.0\.self_attn\.kv_b_proj"):
        read_peft(tmp_path, engine_for(deepseek[1]).info)


def test_deepseek_as_it_is_published(tmp_path, monkeypatch):
    """With fp8 blocks that straddle heads, a layer for multi-token prediction, and own code."""
    config = DEEPSEEK | {"hidden_size": 160, "kv_lora_rank": 160, "first_k_dense_replace": 2}
    model, _ = saved("deepseek_v3", tmp_path, **config)
    stored = load_file(tmp_path / "model.safetensors")
    for name, weight in model.named_parameters():
        if "_proj" in name:
            scales = torch.rand([-(-size // 128) for size in weight.shape]) + 1
            scales *= weight.abs().max() / FP8_MAX
            each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
            each = each[: len(weight), : weight.shape[1]]
            stored[name], stored[f"{name}_scale_inv"] = (weight / each).to(FP8), scales
            weight.copy_(stored[name].float() * each)
    stored["model.layers.2.eh_proj.weight"] = torch.ones(160, 320)
    save_file(stored, tmp_path / "model.safetensors")
    published = json.loads((tmp_path / "config.json").read_text()) | {
        "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
        "num_nextn_predict_layers": 1,
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "weight_block_size": [128, 128],
        },
    }
    (tmp_path / "config.json").write_text(json.dumps(published))
    check_logprobs(model, tmp_path, "cpu", monkeypatch)
