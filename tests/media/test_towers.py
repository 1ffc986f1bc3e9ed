"""Each family with images, against `transformers`, on small random checkpoints."""

import asyncio
from importlib import import_module

import numpy as np
import pytest
import torch
import transformers
from checkpoints import QWEN_HYBRID, SMALL, random_checkpoint, write_bpe_tokenizer
from engines import engine_for, run
from families import KERNELS, TOLERANCES, on, queued_ahead
from PIL import Image

from despina.kernels import cpu
from despina.protocol.generation import GenerateRequest, Sampling
from despina.protocol.settings import EngineSettings
from despina.text.media.images import ImageReader
from despina.text.tokenizer import Tokenizer

SPECIAL = {"image_token": "<I>", "boi_token": "<B>", "eoi_token": "<E>", "video_token": "<V>"}
IMAGE, OPEN, CLOSE, VIDEO = range(316, 320)
TOWER = {"hidden_size": 32, "intermediate_size": 48, "initializer_range": 0.1}
LAYERS = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
QWEN = {
    "vision_config": TOWER
    | {"depth": 3, "num_heads": 2, "patch_size": 4, "out_hidden_size": 64}
    | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]},
    "image_token_id": IMAGE,
    "vision_start_token_id": OPEN,
    "vision_end_token_id": CLOSE,
}
QWEN_TEXT = {"head_dim": 16, "rope_parameters": MROPE | {"mrope_section": [4, 2, 2]}}
QWEN_PIXELS = "Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}
GEMMA_TEXT = {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
GEMMA_TEXT |= {"sliding_window": 20, "pad_token_id": 0}
GEMMA4_TEXT = GEMMA_TEXT | {"global_head_dim": 32, "vocab_size_per_layer_input": 320}
GEMMA4 = {
    "vision_config": LAYERS
    | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256},
    "image_token_id": IMAGE,
}
GEMMA4_PIXELS = "Gemma4", {"patch_size": 4, "max_soft_tokens": 70}
# The model's type, its text model's config, the rest of its config, and its image processor.
FAMILIES = {
    "qwen3-vl": ("qwen3_vl", QWEN_TEXT, QWEN, QWEN_PIXELS),
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        QWEN_TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
        QWEN,
        QWEN_PIXELS,
    ),
    "qwen3.5": (
        "qwen3_5",
        QWEN_HYBRID | {"head_dim": 32, "rope_parameters": MROPE | {"mrope_section": [2, 1, 1]}},
        QWEN,
        QWEN_PIXELS,
    ),
    "gemma3": (
        "gemma3",
        GEMMA_TEXT,
        {"vision_config": LAYERS | {"image_size": 48}, "mm_tokens_per_image": 36}
        | {"image_token_index": IMAGE},
        ("Gemma3", {"size": {"height": 48, "width": 48}}),
    ),
    "gemma4": (
        "gemma4",
        GEMMA4_TEXT | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
        GEMMA4,
        GEMMA4_PIXELS,
    ),
    "gemma4-small": (
        "gemma4",
        GEMMA4_TEXT | {"hidden_size_per_layer_input": 8},
        GEMMA4,
        GEMMA4_PIXELS,
    ),
}


def noise(width, height, seed):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    (model_type, text, rest, (kind, settings)) = FAMILIES[request.param]
    folder = tmp_path_factory.mktemp("vlm")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, text_config=SMALL | text, **rest)
    model = (
        transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    )
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith("bias") or not parameter.any():
            parameter.add_(torch.randn_like(parameter) * 0.2)
        if model_type == "gemma4" and "q_norm" in name:
            parameter.mul_(len(parameter) ** -0.5)
    model.save_pretrained(folder)
    write_bpe_tokenizer(folder, 316)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens({"additional_special_tokens": [*SPECIAL.values()]})
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, extra_special_tokens=SPECIAL
    )
    tokenizer.save_pretrained(folder)
    package = {"Qwen2VL": "qwen2_vl"}.get(kind, kind.lower())
    module = import_module(f"transformers.models.{package}.image_processing_pil_{package}")
    (processor := getattr(module, f"{kind}ImageProcessorPil")(**settings)).save_pretrained(folder)
    return model, processor, folder


def exact_logprobs(model, processor, token_ids, images):
    pixels = dict(processor(images, return_tensors="pt")) if images else {}
    pixels = {k: v for k, v in pixels.items() if not k.startswith("num_")}
    ids = torch.tensor([token_ids])
    marks = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
    model.model.rope_deltas = None
    return model(ids, **pixels, **{marks: (ids == IMAGE).int()}).logits[0, :-1].log_softmax(-1)


@pytest.mark.parametrize("kernels", KERNELS)
def test_logprobs_in_chunks_in_a_batch_and_from_the_prefix_cache(family, kernels, monkeypatch):
    if kernels == "reference":
        monkeypatch.setattr(cpu, "unavailable_reason", lambda: "a test says so")
    model, processor, folder = family
    step = 80 if "gemma" in model.config.model_type else 24  # Gemma reads an image in one step.
    limits = {"max_num_tokens": step, "max_batch_size": 4, "max_seq_len": 512}
    engine = engine_for(folder, kv_cache_tokens=2048, **on(kernels) | limits)
    reader = ImageReader(folder, Tokenizer.load(folder), engine.info, EngineSettings())
    wide, tall, other = noise(90, 50, 0), noise(30, 70, 1), noise(30, 70, 2)
    image = "<B><I><E>" if "qwen" in model.config.model_type else reader.placeholder
    text = f"look at {image} and then at {image} and say what is in them now"
    sampling = Sampling(max_tokens=6, seed=0, logprobs=5, logit_bias={IMAGE: -np.inf})

    def computed(*asked):
        prompts = [asyncio.run(reader.prompt(*each, False, 512)) for each in asked]
        before = engine.scheduler.stats.prompt_tokens
        outputs = run(engine, [GenerateRequest(x, sampling, media=x.media) for x in prompts])
        for (_, images), prompt, output in zip(asked, prompts, outputs, strict=True):
            exact = exact_logprobs(model, processor, prompt + output.token_ids, images)[-6:]
            for row, logprob in zip(exact, output.logprobs, strict=True):
                ids, values = zip(*logprob.top, strict=True)
                assert values == pytest.approx(row[list(ids)].tolist(), abs=TOLERANCES[kernels])
        return (engine.scheduler.stats.prompt_tokens - before) / len(prompts[0])

    computed((text, [wide, tall]), ("no image", []), (image + "so", [other]))
    assert computed((text, [wide, tall])) < 0.5
    computed((text, [wide, other]))  # Its tokens are the same.


def test_drafts_beside_images(family):
    _, _, folder = family
    small = random_checkpoint(folder / "small", "llama")
    limits, outputs = {"max_num_tokens": 80, "max_seq_len": 512}, []
    for config in None, {"model": str(small), "adaptive": False}:
        engine, _ = queued_ahead(folder, config, **limits)
        reader = ImageReader(folder, Tokenizer.load(folder), engine.info, EngineSettings())
        image = "<B><I><E>" if "qwen" in engine.info.architecture else reader.placeholder
        prompt = asyncio.run(reader.prompt(f"see {image} now", [noise(90, 50, 0)], False, 512))
        sampling = Sampling(max_tokens=20, seed=0, temperature=2, logprobs=2)
        outputs += run(engine, [GenerateRequest(prompt, sampling, media=prompt.media)])
    stats = engine.scheduler.stats
    assert outputs[0] == outputs[1] and 0 < stats.accepted_draft_tokens < stats.draft_tokens
