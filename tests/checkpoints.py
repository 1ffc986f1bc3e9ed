"""The checkpoints that tests run on."""

import shutil

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

SMALL = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.12,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 20,
    # With little in its state, a head's output is near 0, and the norm would magnify its rounding.
    "rms_norm_eps": 1e-3,
    "initializer_range": 0.04,  # With larger weights, `transformers` in fp16 is itself 0.07 off.
}


def random_model(model_type, dtype="float32", device="cpu", **config):
    """A `transformers` model whose norms and biases are random too, so that none can be skipped."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(model_type, **SMALL | config), dtype=getattr(torch, dtype)
        )
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.2)
        if name.endswith("A_log"):  # Some heads forget so slowly that a wrong state would show.
            parameter.data.uniform_(-6, 0)
        if "gemma4" in model_type and "q_norm" in name:  # Trained, it holds the scores' scale.
            parameter.data.mul_(len(parameter) ** -0.5)
        if name.endswith("scale"):  # Gemma 4's router.
            parameter.data.add_(1.0)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer.uniform_(0.5, 0.9)
    return model.eval().requires_grad_(False)


def random_checkpoint(folder, model_type, **config):
    """Writes config.json and weights, but no tokenizer."""
    random_model(model_type, **config).save_pretrained(folder)
    return folder


def downloaded(name):
    """The folder of a model on the Hugging Face Hub."""
    from despina.models.weights.checkpoint import locate

    return locate(name, with_weights=True, on_progress=lambda _: None)


def tiny_chat_checkpoint(folder):
    """A random Llama with SmolLM2's tokenizer and chat template. It splits over 2 or 3 ranks."""
    sizes = {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 6}
    random_checkpoint(folder, "llama", vocab_size=49152, max_position_embeddings=8192, **sizes)
    for path in downloaded(SMOLLM).glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
    return folder


def write_sentencepiece_tokenizer(folder):
    """One that drops the space before a text's first word, as Llama 2's and Mistral's do."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = [
        f"{space}{a}{b}" for a in "abcdefghijklm" for b in "abcdefghijklm" for space in ("▁", "")
    ]
    pieces = ["<unk>", "<s>", "</s>", *words][: SMALL["vocab_size"]]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return tokenizer


def write_bpe_tokenizer(folder, size):
    """As Qwen's is. Each token has a text of its own, and it can read lower-case words."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = "abcdefghijklmnopqrstuvwxyz"
    words = [f"Ġ{a}{b}" for a in letters for b in letters]
    pieces = ["Ġ", "A", "<|endoftext|>", *letters, *words][:size]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[2:3])
    tokenizer.save(str(folder / "tokenizer.json"))


def small_qwen(folder, **sizes):
    """With a tokenizer. Its vocabulary divides evenly by no number of ranks."""
    write_bpe_tokenizer(random_checkpoint(folder, "qwen2", vocab_size=323, **sizes), 323)
    return folder
