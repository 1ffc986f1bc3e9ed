"""config.json and the ways to store weights are read as `transformers` reads them."""

import json
import shutil

import pytest
import torch
from checkpoints import random_checkpoint
from engines import engine_for, run
from families import LIMITS, assert_same_logprobs, prompt_of
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from despina.protocol.generation import GenerateRequest, Sampling

ABSENT = object()
SLIDING = {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]}


def yarn(**fields):
    scaling = {"rope_type": "yarn", "factor": 4.0} | fields
    return {"rope_parameters": ABSENT, "rope_scaling": scaling}


# Each is made to a saved config.json, of every family that it can be.
CHANGES = [
    {"rms_norm_eps": 0.1},
    {"rms_norm_eps": ABSENT},
    {"hidden_act": "gelu_pytorch_tanh"},
    {"hidden_act": "relu"},
    {"hidden_activation": "silu"},
    {"tie_word_embeddings": ABSENT},
    {"attention_bias": True},
    {"mlp_bias": True},
    {"rope_parameters": ABSENT},
    {"rope_parameters": ABSENT, "rope_theta": 300.0},
    {"rope_parameters": ABSENT, "rope_scaling": {"type": "linear", "factor": 3.0}},
    {"rope_theta": 300.0},
    {"partial_rotary_factor": 0.5},
    yarn(),
    yarn(original_max_position_embeddings=128, factor=None),
    yarn(original_max_position_embeddings=128, beta_fast=0, beta_slow=None),
    yarn(attention_factor=1.5, truncate=False),
    yarn(mscale=0.5, mscale_all_dim=2.0),
    yarn() | {"original_max_position_embeddings": 32},
    yarn(original_max_position_embeddings=256) | {"original_max_position_embeddings": 32},
    SLIDING,
    SLIDING | {"use_sliding_window": True},
    {"sliding_window": 9, "layer_types": ABSENT},
    {"sliding_window": 9, "layer_types": ABSENT, "sliding_window_pattern": 2},
    {"sliding_window": 9, "layer_types": None, "use_sliding_window": True, "max_window_layers": 1},
    {"sliding_window": None},
    {"query_pre_attn_scalar": ABSENT, "attention_multiplier": ABSENT},
    {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
]
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "granite", "gemma3_text"]
FAMILIES += ["qwen3_moe", "gpt_oss"]
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def edited(folder, target, changes):
    shutil.copytree(folder, target)
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {name: value for name, value in config.items() if value is not ABSENT}
    (target / "config.json").write_text(json.dumps(kept))
    return target


def assert_same_answer(model, folder, **settings):
    engine, prompt = engine_for(folder, kv_cache_tokens=512, **LIMITS | settings), prompt_of(40)
    sampling = Sampling(max_tokens=1, logprobs=20, prompt_logprobs=20)
    assert_same_logprobs(model, [prompt], run(engine, [GenerateRequest(prompt, sampling)]))
    return engine.info.warnings


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_field_is_read_as_transformers_reads_it(family, tmp_path):
    saved, compared = random_checkpoint(tmp_path / "saved", family, head_dim=16, **EXPERTS), 0
    for number, changes in enumerate(CHANGES):
        folder = edited(saved, tmp_path / str(number), changes)
        try:
            model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
            model(torch.tensor([[1, 2]]))
        except Exception:  # It is no config of this family.
            continue
        if not report["missing_keys"]:
            print(changes)
            assert_same_answer(model, folder)
            compared += 1
    assert compared > len(CHANGES) * 2 / 3


@pytest.mark.parametrize("stored", ["both differ", "both equal", "table", "head"])
def test_a_tied_model_however_it_is_stored(llama, tmp_path, stored):
    folder = edited(llama, tmp_path / "tied", {"tie_word_embeddings": True})
    tensors, table = load_file(llama / "model.safetensors"), "model.embed_tokens.weight"
    if stored == "both equal":
        tensors["lm_head.weight"] = tensors[table].clone()
    tensors.pop({"table": "lm_head.weight", "head": table}.get(stored), None)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert not assert_same_answer(AutoModelForCausalLM.from_pretrained(folder), folder)


def test_unused_tensors_are_named(llama, tmp_path):
    (warning,) = engine_for(edited(llama, tmp_path / "a", {"num_hidden_layers": 1})).info.warnings
    assert "9 of the checkpoint's tensors are not used, such as layers.1." in warning
    biased = random_checkpoint(tmp_path / "b", "llama", mlp_bias=True)
    (warning,) = engine_for(edited(biased, tmp_path / "c", {"mlp_bias": False})).info.warnings
    assert "layers.0.mlp.down_proj.bias" in warning


OWN_CODE = """
from transformers import LlamaForCausalLM

class OwnForCausalLM(LlamaForCausalLM):
    def forward(self, *args, **options):
        output = super().forward(*args, **options)
        output.logits = output.logits * 2
        return output
"""


@pytest.mark.parametrize("trusted", [True, False])
def test_a_known_model_type_with_its_own_class(llama, tmp_path, trusted, monkeypatch):
    from despina.system import trust

    classes = {"auto_map": {"AutoModelForCausalLM": "own.OwnForCausalLM"}}
    folder = edited(llama, tmp_path / "own", classes)
    (folder / "own.py").write_text(OWN_CODE)
    monkeypatch.setenv(trust.VARIABLE, "1" if trusted else "")
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trusted)
    assert (type(model).__name__ == "OwnForCausalLM") == trusted
    (warning,) = assert_same_answer(model, folder)
    assert "own.OwnForCausalLM" in warning and ("--trust-remote-code" in warning) != trusted
    assert "--trust-remote-code" in engine_for(folder, quantization="int8").info.warnings[0]
