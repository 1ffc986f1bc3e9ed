"""The whole engine on a GPU, at real layer shapes, is as exact as `transformers` is in 16 bits."""

import copy

import numpy as np
import pytest
import torch
from checkpoints import random_model
from engines import engine_for, run

from despina.protocol.generation import GenerateRequest, Sampling

FIELDS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
GEMMA4 = {"model_type": "gemma4_text", "vocab_size": 151936, "final_logit_softcapping": 30.0}
SHAPES = {
    "qwen2.5-0.5b": ((24, 896, 4864, 14, 2), {"vocab_size": 151936, "tie_word_embeddings": True}),
    "qwen3.5-9b": ((4, 4096, 12288, 16, 4), {"model_type": "qwen3_5_text", "vocab_size": 151936}),
    "qwen3-next-80b": (
        (4, 2048, 5120, 16, 2),
        {"model_type": "qwen3_next", "vocab_size": 151936, "num_experts": 64},
    ),
    "nemotron-h-8b": (
        (5, 4096, 21504, 32, 8),
        {
            "model_type": "nemotron_h",
            "vocab_size": 151936,
            "hybrid_override_pattern": "M-M*-",
            "chunk_size": 32,
        },
    ),
    "granite-4.0-h-tiny": (
        (3, 1536, 512, 12, 4),
        {
            "model_type": "granitemoehybrid",
            "vocab_size": 151936,
            "layer_types": ["mamba", "attention", "mamba"],
            "mamba_n_heads": 48,
            "mamba_d_state": 128,
            "mamba_chunk_size": 32,
            "num_local_experts": 64,
            "num_experts_per_tok": 6,
        },
    ),
    "qwen2.5-14b": ((3, 5120, 13824, 40, 8), {"vocab_size": 152064}),
    "qwen3-30b-a3b": (
        (2, 2048, 6144, 32, 4),
        {"model_type": "qwen3_moe", "vocab_size": 151936, "head_dim": 128, "norm_topk_prob": True},
    ),
    "mixtral-8x7b": ((1, 4096, 14336, 32, 8), {"model_type": "mixtral", "vocab_size": 151936}),
    "gpt-oss-20b": (
        (2, 2880, 2880, 64, 8),
        {"model_type": "gpt_oss", "vocab_size": 201088, "num_local_experts": 32},
    ),
    "gemma-4-26b-a4b": (
        (2, 2816, 2112, 16, 8),
        GEMMA4
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 2,
            "hidden_size_per_layer_input": 0,
        }
        | {
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
        },
    ),
    "gemma-4-e4b": (
        (4, 2560, 10240, 8, 2),
        GEMMA4
        | {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    ),
    "glm-4.7-flash": (
        (2, 2048, 10240, 20, 20),
        {"model_type": "glm4_moe_lite", "vocab_size": 154880},
    ),
    "glm-4.5-air": (
        (2, 4096, 10944, 96, 8),
        {"model_type": "glm4_moe", "vocab_size": 151552, "head_dim": 128, "attention_bias": True},
    ),
    "deepseek-v3": (
        (2, 7168, 18432, 128, 128),
        {
            "model_type": "deepseek_v3",
            "vocab_size": 151936,
            "first_k_dense_replace": 1,
            "n_routed_experts": 32,
        },
    ),
}


def workload():
    random = np.random.default_rng(0)

    def tokens(count):
        return random.integers(0, 150000, count).tolist()

    shared = tokens(300)
    prompts = [
        tokens(1500),
        *(shared + tokens(n) for n in (0, 1, 90)),
        *map(tokens, range(1, 200, 5)),
    ]
    sampling = Sampling(max_tokens=100, top_p=0.9, seed=1, logprobs=5)
    return [GenerateRequest(prompt, sampling, 1 + row % 2) for row, prompt in enumerate(prompts)]


def is_routed_clearly(mixtral, tokens, dtype):
    """By position, whether no rounding to `dtype` can swap the second and the third expert."""
    (logits,) = mixtral.model(tokens, output_router_logits=True).router_logits
    _, second, third = logits.topk(3).values.unbind(-1)
    return second - third > 16 * torch.finfo(getattr(torch, dtype)).eps


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", SHAPES)
def test_as_close_to_fp32_as_transformers_is(name, dtype, tmp_path):
    sizes, others = SHAPES[name]
    config = {"model_type": "qwen2"} | dict(zip(FIELDS.split(), sizes, strict=True)) | others
    narrow = random_model(
        dtype=dtype, device="cuda", initializer_range=0.02, max_position_embeddings=2048, **config
    )
    narrow.save_pretrained(tmp_path)
    wide = copy.deepcopy(narrow).float()
    engine = engine_for(
        tmp_path, "cuda", max_num_tokens=640, max_batch_size=96, kv_cache_tokens=9000
    )
    requests = workload()
    outputs = run(engine, requests)
    stats = engine.scheduler.stats
    assert engine.info.dtype == dtype and stats.preemptions > 0 and stats.reused_blocks > 0

    ours, theirs, is_clear, is_mixtral = [], [], [], config["model_type"] == "mixtral"
    prompts = [request.prompt for request in requests for _ in range(request.num_samples)]
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = torch.tensor([prompt + output.token_ids[:-1]], device="cuda")
        listed = [
            [(token, each.value), *each.top]
            for token, each in zip(output.token_ids, output.logprobs, strict=True)
        ]
        ids, values = torch.tensor(listed, device="cuda").unbind(-1)
        exact, rounded = (
            model(tokens, logits_to_keep=100)
            .logits[0]
            .float()
            .log_softmax(-1)
            .gather(1, ids.long())
            for model in (wide, narrow)
        )
        ours.append(values - exact)
        theirs.append(rounded - exact)
        if is_mixtral:
            is_clear.append(is_routed_clearly(wide, tokens, dtype)[-100:])
    ours, theirs = torch.cat(ours).abs(), torch.cat(theirs).abs()
    print(f"{name} {dtype}: mean error {ours.mean():.5f}, transformers' {theirs.mean():.5f}")
    # A swap costs Mixtral over a nat, so in fp16 a few of them settle the mean by chance.
    assert ours.mean() <= theirs.mean() or (is_mixtral and dtype == "float16")
    # The largest of 40,000 errors is itself noisy. In a mixture, it is a near tie between experts.
    worst = 0.99 if any("experts" in name for name in narrow.state_dict()) else 1.0
    assert ours.quantile(worst) <= 1.25 * theirs.quantile(worst)
    if is_mixtral:
        ours, theirs = (each[torch.cat(is_clear)] for each in (ours, theirs))
        assert ours.mean() <= theirs.mean() and ours.max() <= 1.25 * theirs.max()
