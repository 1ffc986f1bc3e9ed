"""Quantised checkpoints, and rounding ordinary ones as they load."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from checkpoints import random_model, write_bpe_tokenizer
from engines import engine_for, run
from families import check_ranks, on
from kernel_cases import quantised_forms
from safetensors import safe_open
from safetensors.torch import save_file

import despina
from despina.errors import StartupError
from despina.kernels.quantised import FP8, quantise
from despina.models.weights.quantised_formats import read_quantised
from despina.models.weights.quantization_config import read_quantization_config
from despina.protocol.generation import GenerateRequest, Sampling

# Random weights, packed by AutoGPTQ 0.7.1, AutoAWQ 0.2.7, compressed-tensors 0.21, ModelOpt 0.49
# and, for "fp8-blocks", transformers. Each has its config, and the weight that it stands for.
PUBLISHED = safe_open(Path(__file__).with_name("published.safetensors"), "pt")
SIZES = {"hidden_size": 128, "intermediate_size": 256}
GPTQ, NVFP4 = {"quant_method": "gptq", "bits": 4}, {"quant_algo": "NVFP4"}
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
    rounding = 2**-8 if name == "ct-nvfp4" else 0  # That library unpacks to bf16.
    assert weight.kind == scheme.kind and weight.dequantised().allclose(expected, rounding, 0)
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


@pytest.mark.parametrize(
    ("kind", "most"), [("int4", 0.105), ("int8", 0.011), ("fp8", 0.03), ("fp4", 0.14)]
)
def test_rounding_loses_no_more_than_its_bits_must(kind, most):
    """Steps of 4.5 / 127 deviations, for instance, leave an error of that over the root of 12."""
    torch.manual_seed(0)
    weight = torch.randn(64, 1000) * torch.logspace(-4, 2, 64)[:, None]
    weight[3] = 0
    error = (quantise(weight, kind).dequantised() - weight).norm(dim=1)
    assert (error <= most * weight.norm(dim=1)).all()


def as_gptq(weight, order):
    """Four bits, with groups in the order of importance."""
    weight[0] = weight[0].abs()  # Its zero point is 0, so the offset borrows from the next one's.
    rounded = quantise(weight[:, order], "int4")

    def words(codes):
        pairs = codes.to(torch.uint8).unflatten(1, (-1, 2))
        return (pairs[..., 0] | pairs[..., 1] << 4).contiguous().view(torch.int32)

    return rounded.dequantised()[:, order.argsort()], {
        "qweight": words(rounded.codes[:, order.argsort()]).T,
        "qzeros": words(rounded.zeros.T) - 0x11111111,
        "scales": rounded.scales.T,
        "g_idx": (order.argsort() // rounded.group).int(),
    }


def as_fp8(weight, order):
    rounded = quantise(weight, "fp8")
    return rounded.dequantised(), {
        "weight": rounded.codes.view(FP8),
        "weight_scale": rounded.scales,
    }


def as_fp8_blocks(weight, order):
    """With scales that are powers of two, stored as their exponents."""
    exponents = torch.randint(117, 121, [-(-size // 128) for size in weight.shape])
    scales = (2.0 ** (exponents - 127)).kron(torch.ones(128, 128))[: len(weight), : weight.shape[1]]
    codes = (weight / scales).clamp(-448, 448).to(FP8)
    return codes.float() * scales, {"weight": codes, "weight_scale_inv": exponents.byte()}


def as_nvfp4(weight, order):
    rounded = quantise(weight, "fp4", 16)
    factor = rounded.scales.max() / 448
    scales = (rounded.scales / factor).to(FP8)
    return replace(rounded, scales=scales.float() * factor).dequantised(), {
        "weight": rounded.codes[:, 0::2] | rounded.codes[:, 1::2] << 4,
        "weight_scale": scales,
        "weight_scale_2": factor,
        "input_scale": torch.tensor(0.1),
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
    describe(folder, model, config)
    return model


def describe(folder, model, config):
    described = model.config.to_dict()
    if "quant_algo" in config:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    else:
        described["quantization_config"] = config
    (folder / "config.json").write_text(json.dumps(described))


def quantised_mixture(folder, store, config):
    """With a module for each expert."""
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    model = random_model("qwen3_moe", num_hidden_layers=1, **SIZES | sizes)
    tensors, at = dict(model.state_dict()), "model.layers.0.mlp.experts"
    gates, ups = tensors.pop(f"{at}.gate_up_proj").chunk(2, 1)
    for name, weights in {"gate": gates, "up": ups, "down": tensors.pop(f"{at}.down_proj")}.items():
        for number, weight in enumerate(weights):
            weight[:], stored = store(weight, torch.arange(weight.shape[1]))
            module = f"{at}.{number}.{name}_proj"
            tensors |= {f"{module}.{suffix}": x.contiguous() for suffix, x in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    describe(folder, model, config)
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
    return engine_for(folder, **on(device) | limits | settings)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("store", "config"),
    [(as_gptq, GPTQ), (as_fp8, {"quant_method": "fbgemm_fp8"}), (as_nvfp4, NVFP4)],
    ids=["gptq", "fp8", "nvfp4"],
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


@pytest.mark.parametrize(
    ("store", "config"),
    [
        (as_gptq, GPTQ),
        (as_fp8_blocks, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        (as_nvfp4, NVFP4),
    ],
    ids=["gptq", "fp8", "nvfp4"],
)
def test_quantised_experts_match_transformers(tmp_path, store, config):
    model = quantised_mixture(tmp_path, store, config)
    engine = small_engine(tmp_path, "cpu")
    assert error_against(model, engine) < 1e-4 and not engine.info.warnings
    check_ranks(model, tmp_path)


def test_gpt_oss_in_mxfp4_matches_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = random_model("gpt_oss", num_local_experts=5, head_dim=16, intermediate_size=128)
    tensors = dict(model.state_dict())
    for name in [each for each in tensors if each.endswith("_proj")]:
        weight = tensors.pop(name)
        shape = len(weight), weight.shape[2], weight.shape[1] // 32
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16)).byte()
        scales = tensors[f"{name}_scales"] = torch.randint(120, 124, shape).byte()
        weight[:] = convert_moe_packed_tensors(blocks, scales)
    save_file(tensors, tmp_path / "model.safetensors")
    describe(tmp_path, model, {"quant_method": "mxfp4"})
    engine = small_engine(tmp_path, "cpu", dtype="float32")
    assert error_against(model, engine) < 1e-4 and not engine.info.warnings
    check_ranks(model, tmp_path, dtype="float32")


def test_experts_are_rounded_while_loading_and_their_router_is_not(tmp_path):
    model = random_model("mixtral", num_local_experts=3)
    model.save_pretrained(tmp_path)
    for name, weight in model.named_parameters():
        if "_proj" in name or "lm_head" in name:
            weight.flatten(0, -2)[:] = quantise(weight.flatten(0, -2), "int8").dequantised()
    assert error_against(model, small_engine(tmp_path, "cpu", quantization="int8")) < 1e-4


def test_kv_scales_that_an_fp8_cache_would_need_are_named(tmp_path):
    def store(weight, order):
        dequantised, stored = as_fp8(weight, order)
        return dequantised, stored | {"k_scale": torch.tensor(2.5)}

    quantised_checkpoint(tmp_path, store, {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"})
    assert not small_engine(tmp_path, "cpu").info.warnings
    assert (
        "scales reach 2.5" in f"{small_engine(tmp_path, 'cpu', kv_cache_dtype='fp8').info.warnings}"
    )


def test_ranks_unpack_the_weights_whose_groups_they_cannot_split(tmp_path):
    model = quantised_checkpoint(tmp_path, as_gptq, GPTQ)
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
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        ({"quant_method": "AWQ", "version": "GEMV"}, "gemm version only"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "nor transforms"),
        ({"quant_method": "compressed-tensors"}, "not in the form"),
        ("int4", "not in the form"),
    ],
)
def test_what_cannot_be_loaded_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        read_quantization_config(config)
