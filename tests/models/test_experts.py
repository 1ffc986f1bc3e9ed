"""Mixtures of experts."""

import pytest
from checkpoints import SMALL, random_model
from engines import engine_for, run
from families import (
    LIMITS,
    check_cache,
    check_logprobs,
    check_lora,
    check_ranks,
    check_update,
    prompt_of,
)
from transformers import AutoConfig

from despina.engine.calibration import _experts_s
from despina.engine.schedule.pacing import StepCost, further_experts
from despina.errors import StartupError
from despina.kernels.cpu import CpuBackend
from despina.models.lora.reading import read_peft
from despina.protocol.generation import GenerateRequest, Sampling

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


def test_new_weights(mixture):
    check_update(*mixture)


def test_two_ranks_divide_the_width(mixture):
    check_ranks(*mixture)


def test_ranks_divide_the_experts(qwen):
    check_ranks(*qwen, enable_expert_parallel=True)
    check_ranks(*qwen, size=4, moe_expert_parallel_size=2)
    with pytest.raises(StartupError, match="must divide the tensor-parallel size of 1"):
        engine_for(qwen[1], moe_expert_parallel_size=2)


def test_prefix_hits_and_preemption(qwen):
    assert check_cache(*qwen) > 0


def test_prefix_hits_and_preemption_in_each_family(mixture):
    assert check_cache(*mixture) > 0


def test_names_as_transformers_has_them_in_memory(mixture, tmp_path, monkeypatch):
    mixture[0].save_pretrained(tmp_path, save_original_format=False)
    check_logprobs(mixture[0], tmp_path, "cpu", monkeypatch)


def test_transposed_experts(tmp_path, monkeypatch):
    """Its gate/up is square, so only its down tells which way they are stored."""
    from safetensors.torch import save_file

    model, _ = saved("qwen3_moe", tmp_path, **QWEN | {"moe_intermediate_size": 32})
    tensors = {
        name: x.mT.contiguous() if x.dim() == 3 else x for name, x in model.state_dict().items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    check_logprobs(model, tmp_path, "cpu", monkeypatch)


def test_lora_adapts_attention_but_not_routed_experts(qwen, tmp_path):
    from adapters import adapted

    check_lora(*qwen, ["q_proj", "o_proj"])
    adapted(qwen[0], tmp_path, 0, r=2, target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(StartupError, match="cannot adapt routed experts"):
        read_peft(tmp_path, engine_for(qwen[1]).info)


def test_random_weights_spread_tokens_over_the_experts(tmp_path, monkeypatch):
    """Attention has to be wide enough to outweigh the embeddings, as it is in a real model."""
    sizes = {
        "hidden_size": 512,
        "num_hidden_layers": 5,
        "head_dim": 256,
        "moe_intermediate_size": 8,
    }
    AutoConfig.for_model(
        "qwen3_moe", **SMALL | sizes, num_experts=64, num_experts_per_tok=2
    ).save_pretrained(tmp_path)
    engine, read, route = engine_for(tmp_path, load_format="dummy", **LIMITS), [], CpuBackend.route

    def watched(*args):
        routes = route(*args)
        read.append(len(routes.experts.unique()))
        return routes

    monkeypatch.setattr(CpuBackend, "route", watched)
    run(engine, [GenerateRequest(prompt_of(48), Sampling(max_tokens=1))])
    assert min(read[:4]) > 0.85 * 64 * (1 - (1 - 2 / 64) ** 48)


def test_prompts_ride_almost_free_once_every_expert_is_read():
    times = [rows * 1e-5 + 0.017 * further_experts(1 / 16, rows) for rows in (16, 2048)]
    assert _experts_s(1 / 16, 16, times[0], 2048, times[1]) == pytest.approx(0.017)
    cost = StepCost(
        least_s=0.003, row_s=1e-5, pair_s=0, context_s=0, experts_s=0.017, active_share=1 / 16
    )
    assert [cost.decode_s(rows, 0) for rows in (1, 16, 256)] == pytest.approx(
        [0.003, 0.01354, 0.02], rel=1e-3
    )
    assert cost.prompt_rows(256, 0, 9000, 0) == pytest.approx((0.04 - 0.017) / 1e-5 - 256, abs=1)
    assert cost.draft_s(1, 0) > 100 * cost.draft_s(256, 0)
