"""Which of `peft`'s adapters are served."""

import copy
import dataclasses
import json
import shutil

import peft
import pytest
import torch
from engines import engine_for

from despina.errors import StartupError
from despina.models.lora.reading import read_peft


@pytest.fixture(scope="module")
def info(small):
    return engine_for(small.folder, max_seq_len=64).info


def read_changed(small, folder, info, **change):
    shutil.copytree(small.adapters["all"], folder, dirs_exist_ok=True)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    return read_peft(folder, info)


@pytest.mark.parametrize(
    "init",
    [True, False, "gaussian", "Gaussian", "orthogonal", "mica", "nora", "olora", "OLoRA", "pissa"],
)
def test_an_adapter_is_served_only_if_it_left_the_base_model_alone(small, info, tmp_path, init):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=init)
    made = peft.get_peft_model(copy.deepcopy(small.model), config)
    made.save_pretrained(tmp_path)
    before, after = (x.model.layers[0].self_attn.q_proj for x in (small.model, made.unload()))
    if torch.equal(before.weight, after.weight):
        assert read_peft(tmp_path, info).rank == 4
    else:
        with pytest.raises(StartupError, match=f"init_lora_weights is {init}"):
            read_peft(tmp_path, info)


@pytest.mark.parametrize("init", ["lora_ga", "astra", "corda", "loftq", "pissa_niter_4", "newer"])
def test_inits_that_need_data_or_are_unknown_are_refused(small, info, tmp_path, init):
    with pytest.raises(StartupError, match=f"init_lora_weights is {init}"):
        read_changed(small, tmp_path, info, init_lora_weights=init)


def test_every_setting_of_peft_is_known(small, info, tmp_path, caplog):
    refused = set()
    for name in {each.name for each in dataclasses.fields(peft.LoraConfig)} - {"peft_type"}:
        try:
            read_changed(small, tmp_path, info, **{name: {"x": 1} if "pattern" in name else True})
        except StartupError:
            refused.add(name)
    assert refused == {
        *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
        *("alora_invocation_tokens", "arrow_config", "kasa_config"),
    }
    assert not caplog.text
    read_changed(small, tmp_path, info, trained_by="me")
    assert "unknown settings: trained_by" in caplog.text
