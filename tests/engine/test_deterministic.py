"""With --deterministic, a request has the same bits however it is batched, cut or speculated on."""

import json
from pathlib import Path

import numpy as np
import pytest
from checkpoints import QWEN_HYBRID, SMALL, random_checkpoint
from engines import engine_for, run

from despina.errors import StartupError
from despina.protocol.generation import GenerateRequest, Sampling

CONFIGS = Path(__file__).parents[2] / "benchmarks/configs"
LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 50257}
TINY = SMALL | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}


def on_gpu(name, quantization=None):
    config = LLAMA if name == "llama" else json.loads((CONFIGS / f"{name}.json").read_text())
    label = f"cuda-{name}-{quantization}"
    return pytest.param(config, "cuda", quantization, marks=pytest.mark.gpu, id=label)


@pytest.mark.parametrize(
    ("config", "device", "quantization"),
    [
        pytest.param(TINY, "cpu", None, id="cpu"),
        *map(on_gpu, ["llama", "qwen3-30b-a3b", "gpt-oss-20b", "gemma-4-26b-a4b", "glm-4.7-flash"]),
        on_gpu("llama", "fp8"),
        on_gpu("llama", "int4"),
    ],
)
def test_the_same_bits_alone_and_in_a_crowd(config, device, quantization, tmp_path):
    text = config.get("text_config", config) | {"num_hidden_layers": 2, "dtype": "bfloat16"}
    text["tie_word_embeddings"] = False  # Or a random mixture would only repeat its last token.
    if kinds := text.get("layer_types"):
        text["layer_types"] = [kinds[0], kinds[-1]]
    (tmp_path / "config.json").write_text(json.dumps(text | {"max_position_embeddings": 2048}))
    random, scale = np.random.default_rng(0), 1 if device == "cuda" else 0.1
    shared = random.integers(0, 300, int(330 * scale) + 32).tolist()
    lengths = [int(each * scale) for each in (1300, 0, 1, 90, 250, 17, 600)]
    prompts = [shared + random.integers(0, 300, each).tolist() for each in lengths]
    few_words = dict.fromkeys(range(3), 12.0)  # So that lookups find matches, and some are right.
    sampling = {"max_tokens": 70, "logprobs": 5, "top_p": 0.95, "logit_bias": few_words}
    requests = [GenerateRequest(x, Sampling(seed=at, **sampling)) for at, x in enumerate(prompts)]
    crowd = [
        GenerateRequest([at], Sampling(max_tokens=at % 50 + 1)) for at in range(int(200 * scale))
    ]

    def engine(**settings):
        fixed = {"load_format": "dummy", "quantization": quantization, "deterministic": True}
        return engine_for(tmp_path, device, **fixed | settings)

    lone = engine(max_num_tokens=2048, max_batch_size=1, kv_cache_tokens=4096, reuse_prefixes=False)
    wanted = run(lone, requests)
    lookups = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}
    sizes = {"max_num_tokens": 320, "max_batch_size": 160, "kv_cache_tokens": int(6000 * scale)}
    busy = engine(speculative_config=lookups, **sizes)
    assert run(busy, requests + crowd)[: len(requests)] == wanted
    stats = busy.scheduler.stats
    assert stats.reused_blocks and 0 < stats.accepted_draft_tokens < stats.draft_tokens


def test_what_is_not_deterministic_is_refused(tmp_path):
    random_checkpoint(tmp_path, "qwen3_5_text", **QWEN_HYBRID)
    with pytest.raises(StartupError, match="--deterministic does not work with LoRA adapters"):
        engine_for(tmp_path, deterministic=True, lora_modules=("a=b",))
    with pytest.raises(StartupError, match="--deterministic needs the CPU's own kernels"):
        engine_for(tmp_path, deterministic=True, kv_cache_dtype="fp8")
