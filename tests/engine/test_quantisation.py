"""Quantised checkpoints, and rounding ordinary ones as they load."""

import json
from pathlib import Path

import pytest
import torch
from checkpoints import random_model, write_bpe_tokenizer
from engines import engine_for, run
from kernel_cases import quantised_forms
from safetensors import safe_open
from safetensors.torch import save_file

import despina
from despina.errors import StartupError
from despina.kernels.quantised import FP8, quantise
from despina.models.weights.quantised_formats import read_quantised
from despina.models.weights.quantization_config import read_quantization_config
from despina.protocol.generation import GenerateRequest, Sampling

# Random weights, packed by AutoGPTQ 0.7.1, AutoAWQ 0.2.7, compressed-tensors 0.21 and, for
# "fp8-blocks", transformers. Each has its quantization_config, and the weight that it stands for.
PUBLISHED = safe_open(Path(__file__).with_name("published.safetensors"), "pt")
SIZES = {"hidden_size": 128, "intermediate_size": 256}
PROMPT = list(range(3, 83))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("name", sorted(PUBLISHED.metadata()))
def test_a_layout_reads_as_its_library_packed_it(name):
    def read(suffix):
        return (
            PUBLISHED.get_tensor(key)
            if (key := f"{name}.{suffix}") in set(PUBLISHED.keys())
            else None
        )

    scheme, expected = (
        read_quantization_config(json.loads(PUBLISHED.metadata()[name])),
        read("expected").float(),
    )
    weight = read_quantised(read, scheme, *expected.shape)
    assert weight.kind == scheme.kind and torch.equal(weight.dequantised(), expected)
    with pytest.raises(ValueError, match="implies"):
        read_quantised(read, scheme, 2 * len(expected), expected.shape[1])


@pytest.mark.parametrize("form", quantised_forms())
def test_a_ranks_part_holds_the_same_values(form):
    weight = quantised_forms()[form](torch.randn(12, 384))
    part = weight.part(range(4, 8), range(192, 384))
    if "reordered" in form:
        assert part is None
    else:
        assert torch.equal(part.dequantised(), weight.dequantised()[4:8, 192:])


@pytest.mark.parametrize(("kind", "most"), [("int4", 0.105), ("int8", 0.011), ("fp8", 0.03)])
def test_rounding_loses_no_more_than_its_bits_must(kind, most):
    """Steps of 4.5 / 127 deviations, for instance, leave an error of that over the root of 12."""
    torch.manual_seed(0)
    weight = torch.randn(64, 1000) * torch.logspace(-4, 2, 64)[:, None]
    weight[3] = 0
    error = (quantise(weight, kind).dequantised() - weight).norm(dim=1)
    assert (error <= most * weight.norm(dim=1)).all()


def as_gptq(weight, order):
    """Four bits, with groups in the order of importance."""
    rounded = quantise(weight[:, order], "int4")

    def words(codes):
        pairs = codes.to(torch.uint8).unflatten(1, (-1, 2))
        return (pairs[..., 0] | pairs[..., 1] << 4).contiguous().view(torch.int32)

    return rounded.dequantised()[:, order.argsort()], {
        "qweight": words(rounded.codes[:, order.argsort()]).T,
        "qzeros": words((rounded.zeros.T - 1) % 16),
        "scales": rounded.scales.T,
        "g_idx": (order.argsort() // rounded.group).int(),
    }


def as_fp8(weight, order):
    rounded = quantise(weight, "fp8")
    return rounded.dequantised(), {
        "weight": rounded.codes.view(FP8),
        "weight_scale": rounded.scales,
    }


def quantised_checkpoint(folder, store, config):
    """Gives a `transformers` model that holds the same weights. One module is left as it was."""
    model = random_model("qwen3", head_dim=64, attention_bias=True, **SIZES)
    tensors, orders = dict(model.state_dict()), {size: torch.randperm(size) for size in (128, 256)}
    for name, module in model.named_modules():
        if name.endswith("_proj") and name != "model.layers.1.mlp.down_proj":
            module.weight.data, stored = store(
                tensors.pop(f"{name}.weight"), orders[module.in_features]
            )
            tensors |= {f"{name}.{suffix}": each.contiguous() for suffix, each in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    described = model.config.to_dict() | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(described))
    return model


def error_against(model, engine):
    """The mean, over the log-probabilities of a prompt and of some tokens decoded after it."""
    sampling = Sampling(max_tokens=20, temperature=0, logprobs=0, prompt_logprobs=0)
    (output,) = run(engine, [GenerateRequest(PROMPT, sampling)])
    tokens = torch.tensor(PROMPT + output.token_ids)
    exact = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    got = torch.tensor([each.value for each in output.prompt_logprobs + output.logprobs])
    return (got - exact).abs().mean()


def small_engine(folder, device, **settings):
    limits = {"max_batch_size": 2, "max_num_tokens": 16, "max_seq_len": 128}
    return engine_for(
        folder, device, dtype="float16" if device == "cuda" else "auto", **limits, **settings
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("store", "config"),
    [(as_gptq, {"quant_method": "gptq", "bits": 4}), (as_fp8, {"quant_method": "fbgemm_fp8"})],
    ids=["gptq", "fp8"],
)
def test_a_quantised_checkpoint_matches_transformers(tmp_path, store, config, device):
    model = quantised_checkpoint(tmp_path, store, config)
    engine = small_engine(tmp_path, device)
    assert error_against(model, engine) < (1e-4 if device == "cpu" else 0.01)
    assert not engine.info.warnings
    with pytest.raises(StartupError, match="already"):
        small_engine(tmp_path, device, quantization="int8")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_rounding_while_loading_matches_transformers(tmp_path, kind, device):
    model = random_model("llama", dtype="float16", **SIZES)
    model.save_pretrained(tmp_path)
    engine, model = small_engine(tmp_path, device, quantization=kind), model.float()
    for name, module in model.named_modules():
        if name.endswith("_proj") or (name == "lm_head" and device == "cpu"):
            module.weight.data = quantise(
                module.weight, "int8" if name == "lm_head" else kind
            ).dequantised()
    assert error_against(model, engine) < (1e-4 if device == "cpu" else 0.01)


def test_ranks_unpack_the_weights_whose_groups_they_cannot_split(tmp_path):
    model = quantised_checkpoint(tmp_path, as_gptq, {"quant_method": "gptq", "bits": 4})
    write_bpe_tokenizer(tmp_path, 320)
    with pytest.warns(UserWarning, match="3 quantised weights, such as .*o_proj, are kept"):
        llm = despina.LLM(tmp_path, device="cpu", tp_size=2, show_progress=False)
    with llm:
        (result,) = llm.generate(PROMPT, max_tokens=1, prompt_logprobs=0)
    tokens = torch.tensor(PROMPT)
    exact = model(tokens[None]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    assert [each.value for each in result.prompt_logprobs] == pytest.approx(
        exact.tolist(), abs=1e-3
    )


@pytest.mark.parametrize("device", DEVICES)
def test_an_fp8_cache_costs_a_little_accuracy(tmp_path, device):
    model = random_model("llama", initializer_range=0.05, **SIZES)
    model.save_pretrained(tmp_path)
    wide, narrow = (
        error_against(model, small_engine(tmp_path, device, kv_cache_dtype=each))
        for each in ("auto", "fp8")
    )
    assert 3 * wide < narrow < 0.03


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 3}, "have 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "gptq and gptq_v2"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 96}, "not a power of two"),
        ({"quant_method": "AWQ", "version": "GEMV"}, "gemm version only"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "nor transforms"),
        ({"quant_method": "compressed-tensors"}, "not in the form"),
        ("int4", "not in the form"),
    ],
)
def test_what_cannot_be_loaded_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        read_quantization_config(config)
