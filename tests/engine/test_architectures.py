"""Each architecture against `transformers`, on small random checkpoints."""

import numpy as np
import pytest
import torch
from checkpoints import random_model
from engines import engine_for, run

from despina.kernels import cpu
from despina.protocol.generation import GenerateRequest, Sampling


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
}
# The most that a log-probability may be off: some roundings of the precision, on values near 6.
TOLERANCES = {"cpu": 1e-4, "reference": 1e-4, "cuda": 0.03}


@pytest.mark.parametrize(
    "kernels", ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logprobs_match_transformers(name, kernels, tmp_path, monkeypatch):
    model_type, config = ARCHITECTURES[name]
    model = random_model(model_type, **config)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    if kernels == "reference":
        monkeypatch.setattr(cpu, "unavailable_reason", lambda: "a test says so")
    on_gpu = {"device": "cuda", "dtype": "float16"} if kernels == "cuda" else {}
    engine = engine_for(
        tmp_path, max_num_tokens=48, max_batch_size=4, kv_cache_tokens=1024, **on_gpu
    )
    assert engine.info.kernels == kernels

    random = np.random.default_rng(0)
    prompts = [random.integers(0, 320, length).tolist() for length in (150, 1, 37)]
    sampling = Sampling(max_tokens=12, seed=0, logprobs=20, prompt_logprobs=20)
    outputs = run(engine, [GenerateRequest(prompt, sampling) for prompt in prompts])
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = prompt + output.token_ids
        exact = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        reported = output.prompt_logprobs + output.logprobs
        for row, token, logprob in zip(exact, tokens[1:], reported, strict=True):
            ids, values = zip((token, logprob.value), *logprob.top, strict=True)
            assert values == pytest.approx(row[list(ids)].tolist(), abs=TOLERANCES[kernels])
            assert values[1:] == pytest.approx(
                row.topk(20).values.tolist(), abs=TOLERANCES[kernels]
            )
