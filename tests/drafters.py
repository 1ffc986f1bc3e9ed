"""Drafters in plain PyTorch, by their published definitions, and how each is stored."""

import json
from functools import partial

import torch
import torch.nn.functional as F
from checkpoints import random_model
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama


class Head(nn.Module):
    """`step` takes [batch, position, hidden] twice, and gives logits and the next hidden states."""

    def drafts(self, target, tokens, count):
        """Greedily, after the last token."""
        ids = torch.tensor([tokens])
        hidden, made = self.read(target, ids[:, :-1]), []
        for _ in range(count):
            logits, result = self.step(hidden, target.get_input_embeddings()(ids[:, 1:]))
            made.append(int(self.target_ids[logits[0, -1].argmax()]))
            ids = torch.tensor([tokens + made])
            hidden = torch.cat([hidden, result[:, -1:]], 1)
        return made


class Eagle3(Head):
    def __init__(self, target, target_ids, taps, **options):
        super().__init__()
        names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
        self.fields = {name: getattr(target.config, name) for name in (*names, "vocab_size")}
        self.fields |= {"model_type": "llama", "num_hidden_layers": 1}
        self.options, self.taps, self.target_ids = options, taps, target_ids
        config = LlamaConfig(**self.fields, attn_implementation="sdpa")
        width, norm = config.hidden_size, partial(llama.LlamaRMSNorm, eps=config.rms_norm_eps)
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * width, outputs, bias=False))
        layer.hidden_norm, self.norm = norm(width), norm(width)
        self.input_norm = norm(3 * width) if options.get("norm_before_fc") else nn.Identity()
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.lm_head = nn.Linear(width, len(target_ids), bias=False)
        self.rope = llama.LlamaRotaryEmbedding(config)
        for parameter in self.parameters():
            if parameter.dim() == 1:
                parameter.data.normal_(1, 0.2)

    def tapped(self, target, ids):
        states = target.model(ids, output_hidden_states=True).hidden_states
        return torch.cat([states[each] for each in self.taps], -1)

    def read(self, target, ids):
        return self.fc(self.input_norm(self.tapped(target, ids)))

    def step(self, hidden, words):
        layer, normed = self.midlayer, self.midlayer.hidden_norm(hidden)
        x = torch.cat([layer.input_layernorm(words), normed], -1)
        turns = self.rope(x, torch.arange(x.shape[1])[None])
        stream = normed if self.options.get("norm_before_residual") else hidden
        stream = stream + layer.self_attn(x, turns, None)[0]
        stream = stream + layer.mlp(layer.post_attention_layernorm(stream))
        return self.lm_head(self.norm(stream)), stream

    def train_on(self, target, ids, steps):
        """To give what the target would, for the first draft and the second."""
        with torch.no_grad():
            tapped, words = self.tapped(target, ids), target.get_input_embeddings()(ids)
        labels = torch.searchsorted(self.target_ids, ids[0])
        optimiser = torch.optim.Adam(self.parameters(), 1e-3)
        for _ in range(steps):
            hidden, loss = self.fc(self.input_norm(tapped)), 0
            for ahead in (1, 2):
                logits, hidden = self.step(hidden[:, : -1 - (ahead == 1)], words[:, ahead:-1])
                loss = loss + F.cross_entropy(logits[0], labels[ahead + 1 :])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

    def save(self, folder, layout):
        folder.mkdir()
        tensors = self.state_dict() | {"d2t": self.target_ids - torch.arange(len(self.target_ids))}
        own = {"draft_vocab_size": len(self.target_ids)} | self.options
        depth = self.taps[-1] + 3
        if tuple(self.taps) != (2, depth // 2, depth - 3):
            own["eagle_aux_hidden_state_layer_ids"] = self.taps
        if layout == "original":
            config = self.fields | own | {"architectures": ["LlamaForCausalLM"]}
            torch.save(tensors, folder / "pytorch_model.bin")
        else:
            config = own | {"transformer_layer_config": self.fields}
            config |= {"speculators_model_type": "eagle3", "architectures": ["Eagle3Speculator"]}
            renamed = {name.replace("midlayer", "layers.0"): x for name, x in tensors.items()}
            save_file(renamed, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder


class Mtp(Head):
    """It adds its tensors to the target's folder. Its layer is that of a model of one layer."""

    def __init__(self, target, folder, model_type, config):
        super().__init__()
        own = {"num_hidden_layers": 1, "initializer_range": 0.07}
        is_qwen, width = "qwen" in model_type, target.config.hidden_size
        own |= {"layer_types": ["full_attention"]} if is_qwen else {"mlp_layer_types": ["sparse"]}
        self.model = random_model(model_type, **config | own)
        self.model.save_pretrained(folder / "mtp")
        self.norms = nn.ModuleList(
            type(self.model.model.norm)(width, target.config.rms_norm_eps) for _ in range(2)
        )
        for norm in self.norms:
            norm.weight.data.normal_(1, 0.3)
        self.join, self.lm_head = nn.Linear(2 * width, width, bias=False), target.lm_head
        self.target_ids = torch.arange(target.config.vocab_size)

        at = f"model.layers.{target.config.num_hidden_layers}"
        names = [f"{at}.{x}" for x in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        if is_qwen:
            names = [
                f"mtp.{x}" for x in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
            ]
            at = "mtp.layers.0"
        modules = *self.norms, self.join, self.model.model.norm
        tensors = {f"{name}.weight": x.weight.data for name, x in zip(names, modules, strict=True)}
        for name, tensor in load_file(folder / "mtp/model.safetensors").items():
            if ".layers.0." in name:
                tensors[f"{at}.{name.partition('.layers.0.')[2]}"] = tensor
        stored = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
        save_file(stored | tensors, folder / "model.safetensors")

    def read(self, target, ids):
        return target.model(ids, use_cache=False).last_hidden_state

    def step(self, hidden, words):
        x = self.join(torch.cat([self.norms[0](words), self.norms[1](hidden)], -1))
        result = self.model.model(inputs_embeds=x, use_cache=False).last_hidden_state
        return self.lm_head(result), result
