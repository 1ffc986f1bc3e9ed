"""The dense families against `transformers`, on small random checkpoints."""

import pytest
from checkpoints import random_model
from families import DEVICES, KERNELS, check_cache, check_handoff, check_logprobs, check_update


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0} | fields}


SHORT = {"original_max_position_embeddings": 64}
ARCHITECTURES = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama2-linear": ("llama", rope("linear")),
    "llama2-dynamic": ("llama", rope("dynamic")),
    "llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "llama-tied-biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": ("mistral", {"sliding_window": 40, "head_dim": 24}),
    "qwen2": ("qwen2", {}),
    "qwen2-yarn": ("qwen2", rope("yarn", original_max_position_embeddings=256)),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "rms_norm_eps": 0.01}
        | {"attention_multiplier": 0.1, "logits_scaling": 2.0},
    ),
}


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logprobs_match_transformers(name, kernels, tmp_path, monkeypatch):
    model_type, config = ARCHITECTURES[name]
    model = random_model(model_type, **config)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    check_logprobs(model, tmp_path, kernels, monkeypatch)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama-tied-biased", "qwen3", "granite"])
def test_new_weights(name, device, tmp_path):
    model_type, config = ARCHITECTURES[name]
    model = random_model(model_type, **config)
    model.save_pretrained(tmp_path)
    check_update(model, tmp_path, device)


def test_a_model_whose_layers_all_have_a_window(tmp_path):
    model = random_model("mistral", sliding_window=40)
    model.save_pretrained(tmp_path)
    assert check_cache(model, tmp_path) > 0
    check_handoff(model, tmp_path)
