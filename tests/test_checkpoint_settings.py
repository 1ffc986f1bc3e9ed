"""The settings that choose or amend a checkpoint's files."""

import json

import pytest
from checkpoints import SMALL, write_sentencepiece_tokenizer
from huggingface_hub import constants

from despina import StartupError
from despina.engine.devices import choose_dtype
from despina.models.weights.checkpoint import config_of
from despina.protocol.settings import EngineSettings
from despina.text.defaults import Defaults
from despina.text.tokenizer import Tokenizer

LLAMA = SMALL | {"model_type": "llama"}
YARN = {"rope_type": "yarn", "factor": 4.0}


def write(folder, config, name="config.json"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(config))
    return str(folder)


def test_a_revision_is_taken_from_the_hubs_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (refs := tmp_path / "models--org--model/refs").mkdir(parents=True)
    for layers, name in enumerate(["main", "v2"], 1):
        (refs / name).write_text(commit := str(layers) * 40)
        write(refs.parent / "snapshots" / commit, LLAMA | {"num_hidden_layers": layers})
    specs = [config_of("org/model", EngineSettings(revision=x)) for x in (None, "v2", "1" * 40)]
    assert [len(each.layers) for each in specs] == [1, 2, 1]


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_theta": 5e5, "rope_type": "linear", "factor": 2.0}},
    ],
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": YARN}, ("yarn", 4, 5e5)),
        ({"rope_parameters": YARN | {"rope_theta": 1e6}}, ("yarn", 4, 1e6)),
        ({"rope_theta": 1e6}, ("linear", 2, 1e6)),
    ],
)
def test_rope_is_overridden_in_either_spelling(tmp_path, stored, overrides, expected):
    spec = config_of(write(tmp_path, LLAMA | stored), EngineSettings(hf_overrides=overrides))
    (rope,) = set(spec.ropes)
    assert (rope.rope_type, rope.factor, rope.rope_theta) == expected


def test_a_nested_config_is_merged(tmp_path):
    folder = write(tmp_path, {"model_type": "gemma3", "text_config": SMALL})
    spec = config_of(folder, EngineSettings(hf_overrides={"text_config": {"num_hidden_layers": 1}}))
    assert (len(spec.layers), spec.vocab_size) == (1, SMALL["vocab_size"])


def test_a_formats_name_quantises_nothing(tmp_path):
    import torch

    settings, cpu = EngineSettings(quantization="stored"), torch.device("cpu")
    gptq = {"quantization_config": {"quant_method": "gptq", "bits": 8}, "dtype": "float16"}
    assert choose_dtype(config_of(write(tmp_path, LLAMA | gptq)), settings, cpu) == torch.float16
    with pytest.raises(StartupError, match="is not quantised"):
        choose_dtype(config_of(write(tmp_path, LLAMA)), settings, cpu)


def test_another_tokenizer_keeps_the_models_end_tokens(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    write(model := tmp_path / "model", {"eos_token_id": [7, 8]}, "generation_config.json")
    write(model, LLAMA)
    settings = EngineSettings(hf_overrides={"eos_token_id": 9})
    assert sorted(Tokenizer.load(tmp_path, settings, model).eos_token_ids) == [7, 8, 9]


def test_sampling_defaults(tmp_path):
    stored = {"temperature": 0.6, "top_k": -1, "max_new_tokens": 8, "do_sample": True}
    folder = write(tmp_path, stored, "generation_config.json")

    def applied(source="none", **overrides):
        settings = EngineSettings(generation_config=source, override_generation_config=overrides)
        return Defaults.read(tmp_path, settings).applied({"max_tokens": 20})

    assert applied() == {"max_tokens": 20}
    assert applied("auto") == {"max_tokens": 20, "temperature": 0.6, "top_k": -1}
    assert applied(folder, temperature=0) == {"max_tokens": 8, "temperature": 0, "top_k": -1}
    assert applied(max_new_tokens=3) == {"max_tokens": 3}
    with pytest.raises(StartupError, match="top_p in override_generation_config must be"):
        applied(top_p=2)
    with pytest.raises(StartupError, match="Did you mean 'temperature'"):
        applied(temprature=2)
    with pytest.raises(StartupError, match="cannot be read"):
        applied(str(tmp_path / "absent"))
