"""Mixtures of experts."""

import pytest
from checkpoints import random_model
from engines import engine_for
from families import check_cache, check_logprobs, check_lora, check_ranks

from despina.errors import StartupError
from despina.models.lora.reading import read_peft

QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
VARIANTS = {
    "qwen3_moe": QWEN | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 5, "residual_multiplier": 0.3, "attention_multiplier": 0.2},
    "gpt_oss": {"num_local_experts": 6, "head_dim": 16, "sliding_window": 20, "swiglu_limit": 1.0},
}


def saved(model_type, folder, **config):
    model = random_model(model_type, **config)
    model.save_pretrained(folder)
    return model, folder


@pytest.fixture(scope="module", params=VARIANTS)
def mixture(request, tmp_path_factory):
    return saved(request.param, tmp_path_factory.mktemp(request.param), **VARIANTS[request.param])


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    config = VARIANTS["qwen3_moe"] | {"norm_topk_prob": True}
    return saved("qwen3_moe", tmp_path_factory.mktemp("qwen"), **config)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_logprobs_match_transformers(mixture, kernels, monkeypatch):
    check_logprobs(*mixture, kernels, monkeypatch)


def test_two_ranks_divide_the_width(mixture):
    check_ranks(*mixture)


def test_ranks_divide_the_experts(qwen):
    check_ranks(*qwen, enable_expert_parallel=True)
    check_ranks(*qwen, size=4, moe_expert_parallel_size=2)
    with pytest.raises(StartupError, match="must divide the tensor-parallel size of 1"):
        engine_for(qwen[1], moe_expert_parallel_size=2)


def test_prefix_hits_and_preemption(qwen):
    assert check_cache(*qwen) > 0


@pytest.mark.parametrize("transposed", [False, True])
def test_experts_in_one_tensor(tmp_path, transposed, monkeypatch):
    """Its gate/up is square, so only its down tells which way they are stored."""
    from safetensors.torch import save_file

    model, _ = saved("qwen3_moe", tmp_path, **QWEN | {"moe_intermediate_size": 32})
    tensors = {
        name: x.mT.contiguous() if transposed and x.dim() == 3 else x
        for name, x in model.state_dict().items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    check_logprobs(model, tmp_path, "cpu", monkeypatch)


def test_lora_adapts_attention_but_not_routed_experts(qwen, tmp_path):
    from adapters import adapted

    check_lora(*qwen, ["q_proj", "o_proj"])
    adapted(qwen[0], tmp_path, 0, r=2, target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(StartupError, match="cannot adapt routed experts"):
        read_peft(tmp_path, engine_for(qwen[1]).info)
