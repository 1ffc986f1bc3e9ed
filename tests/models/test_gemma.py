"""Gemma, whose layers have windows of their own."""

import pytest
from checkpoints import SMALL, random_model
from families import (
    DEVICES,
    KERNELS,
    check_cache,
    check_handoff,
    check_logprobs,
    check_lora,
    check_ranks,
)

GEMMA3 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 40,
    "head_dim": 16,
    "query_pre_attn_scalar": 9,
    "final_logit_softcapping": 4.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "pad_token_id": 0,
}
VARIANTS = {"gemma3": ("gemma3_text", GEMMA3)}


@pytest.fixture(scope="module", params=VARIANTS)
def gemma(request, tmp_path_factory):
    model_type, config = VARIANTS[request.param]
    model, folder = random_model(model_type, **config), tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize("kernels", KERNELS)
def test_logprobs_match_transformers(gemma, kernels, monkeypatch):
    check_logprobs(*gemma, kernels, monkeypatch)


@pytest.mark.parametrize("device", DEVICES)
def test_prefix_hits_and_preemption(gemma, device):
    assert check_cache(*gemma, device) > 0


def test_lora(gemma):
    check_lora(*gemma, ["q_proj", "o_proj", "up_proj", "down_proj"])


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
