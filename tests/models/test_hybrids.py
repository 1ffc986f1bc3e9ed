"""Families with recurrent layers."""

import json
import shutil

import pytest
import torch
from checkpoints import QWEN_HYBRID, SMALL, random_model
from families import (
    check_cache,
    check_handoff,
    check_logprobs,
    check_lora,
    check_ranks,
    check_update,
)

from despina.errors import StartupError
from despina.models.config import read_config

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_MOE = QWEN_HYBRID | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48}
NEMOTRON = EXPERTS | {
    "hybrid_override_pattern": "M-M*EM",
    "num_hidden_layers": 6,
    "head_dim": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 24,
    "ssm_state_size": 16,
    "n_groups": 2,
    "use_bias": True,
    "n_routed_experts": 4,
    "moe_shared_expert_intermediate_size": 48,
    "routed_scaling_factor": 2.5,
}
GRANITE = {
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 16,
    "num_local_experts": 4,
    "shared_intermediate_size": 48,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
}
# The model type, its config, and the modules that an adapter is trained on.
VARIANTS = {
    "qwen3.5": ("qwen3_5_text", QWEN_HYBRID, ["q_proj", "in_proj_qkv", "in_proj_a", "out_proj"]),
    "qwen3-next": ("qwen3_next", QWEN_MOE, ["in_proj_qkvz", "in_proj_ba"]),
    "nemotron-h": ("nemotron_h", NEMOTRON, ["in_proj", "k_proj"]),
    "granite": ("granitemoehybrid", GRANITE, ["in_proj", "input_linear", "output_linear"]),
}
# Other forms of the same families.
OTHERS = {
    "qwen3-next, partly dense": (
        "qwen3_next",
        QWEN_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "granite, dense": (
        "granitemoehybrid",
        GRANITE | {"num_local_experts": 0, "mamba_n_groups": 1, "mamba_conv_bias": False},
    ),
    "granite, all attention": (
        "granitemoehybrid",
        GRANITE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
}


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request):
    return VARIANTS[request.param]


@pytest.fixture(scope="module")
def hybrid(variant, tmp_path_factory):
    model_type, config, _ = variant
    model, folder = random_model(model_type, **config), tmp_path_factory.mktemp(model_type)
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_logprobs_match_transformers(hybrid, kernels, monkeypatch):
    check_logprobs(*hybrid, kernels, monkeypatch)


def test_prefix_hits_and_preemption(hybrid):
    assert check_cache(*hybrid) > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "form", [VARIANTS["qwen3.5"][:2], OTHERS["granite, dense"]], ids=["delta", "mamba"]
)
def test_on_a_gpu(form, tmp_path, monkeypatch):
    """Without experts, since a near tie between them goes either way in 16 bits."""
    (model := random_model(form[0], **form[1])).save_pretrained(tmp_path)
    check_logprobs(model, tmp_path, "cuda", monkeypatch)
    assert check_cache(model, tmp_path, "cuda") > 0


def test_lora(hybrid, variant):
    check_lora(*hybrid, variant[2])


def test_new_weights(hybrid):
    check_update(*hybrid)


def test_two_ranks(hybrid):
    check_ranks(*hybrid)


def test_a_handoff(hybrid):
    check_handoff(*hybrid)


@pytest.mark.parametrize("name", OTHERS)
def test_other_forms(name, tmp_path, monkeypatch):
    model_type, config = OTHERS[name]
    (model := random_model(model_type, **config)).save_pretrained(tmp_path)
    check_logprobs(model, tmp_path, "cpu", monkeypatch)


@pytest.mark.parametrize(
    ("model_type", "text"), [("qwen3_5", QWEN_HYBRID), ("qwen3_5_moe", QWEN_MOE)]
)
def test_the_text_model_of_a_multimodal_checkpoint(model_type, text, tmp_path, monkeypatch):
    from transformers import AutoConfig, AutoModelForImageTextToText

    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision["out_hidden_size"] = SMALL["hidden_size"]
    rope = {"rope_type": "default", "mrope_section": [1, 1, 0], "mrope_interleaved": True}
    text = SMALL | text | {"rope_parameters": rope}
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    (model := AutoModelForImageTextToText.from_config(config).eval()).save_pretrained(tmp_path)
    check_logprobs(model, tmp_path, "cpu", monkeypatch)


def test_configs_as_they_were_published(hybrid, tmp_path):
    """Those name the layers in older ways than `save_pretrained` does."""
    model, folder = hybrid
    older = {
        "nemotron_h": {"layers_block_type": None, "hybrid_override_pattern": "M-M*EM"},
        "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    }
    changes = older.get(
        model.config.model_type, {"layer_types": None, "full_attention_interval": 2}
    )
    shutil.copyfile(folder / "config.json", tmp_path / "config.json")
    rewrite_config(tmp_path, **changes, time_step_limit=[0.0, float("inf")])
    assert read_config(tmp_path) == read_config(folder)


def test_the_gates_may_stay_in_16_bits_in_a_quantised_checkpoint(tmp_path, monkeypatch):
    from safetensors.torch import save_file

    model = random_model("qwen3_5_text", **QWEN_HYBRID)
    model.config.save_pretrained(tmp_path)
    stored = model.state_dict()
    for name in [each for each in stored if each.endswith(("_qkv.weight", "_z.weight"))]:
        codes = (stored[name] * 256).to(torch.float8_e4m3fn)
        stored[name].copy_(codes.float() / 256)
        stored |= {name: codes, f"{name}_scale": torch.full((len(codes), 1), 1 / 256)}
    save_file(stored, tmp_path / "model.safetensors")
    rewrite_config(tmp_path, quantization_config={"quant_method": "fp8"})
    check_logprobs(model, tmp_path, "cpu", monkeypatch)  # It would warn of unpacked weights.


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("qwen3.5", {"hidden_act": "gelu_new"}, "'gelu_new' in recurrent layers"),
        ("qwen3.5", {"linear_num_value_heads": 5}, "5 recurrent heads must be a multiple"),
        ("granite", {"layer_types": ["mamba"] * 2}, "no attention layer"),
        ("granite", {"time_step_limit": [0.1, 1.0]}, "time_step_limit"),
        ("nemotron-h", {"moe_latent_size": 16}, "moe_latent_size"),
        ("nemotron-h", {"layers_block_type": ["attention", "mlp", "mlp"]}, "feed-forward layer"),
    ],
)
def test_what_the_kernels_lack_is_refused_by_name(variant, changes, named, tmp_path):
    from transformers import AutoConfig

    model_type, config, _ = VARIANTS[variant]
    AutoConfig.for_model(model_type, **SMALL | config).save_pretrained(tmp_path)
    rewrite_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=named):
        read_config(tmp_path)


def rewrite_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
