"""Random LoRA adapters, made by `peft`."""

import copy

import numpy as np

MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "down_proj", "up_proj"]


def adapted(model, folder, seed, **config):
    """Writes the adapter, and gives a model that has it. Its values fit 16 bits exactly."""
    import peft
    import torch

    made = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**config))
    torch.manual_seed(seed)
    for name, parameter in made.named_parameters():
        if "lora_" in name:
            parameter.data = (torch.randn_like(parameter) * 0.1).half().float()
    made.save_pretrained(folder)
    return made.eval().requires_grad_(False)


def as_tensors(model):
    """As TensorRT-LLM takes it, with the scale in B."""
    rows, config = [], []
    for name, module in model.named_modules():
        if hasattr(module, "lora_A"):
            a, b = module.lora_A["default"].weight, module.lora_B["default"].weight
            rows.append(np.append(a.numpy(), b.numpy() * module.scaling["default"]))
            *_, layer, _, kind = name.split(".")
            config.append([MODULES.index(kind) + 1, int(layer), len(a)])
    weights = np.array([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])
    return {"lora_weights": weights[None].astype(np.float16), "lora_config": np.int32([config])}
