"""What `transformers` makes of SmolLM2 in fp32: the answers that despina must give."""

from functools import cache

from checkpoints import SMOLLM

CAPITAL = "The capital of France is"
DAYS = "Monday, Tuesday, Wednesday,"
COUNT = "1, 2, 3, 4,"


@cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(_folder())


@cache
def model():
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(_folder(), dtype=torch.float32).eval()


def greedy_ids(prompt, max_tokens):
    """The new tokens after a prompt of text or ids, up to and including an EOS."""
    return list(_greedy_ids(_as_ids(prompt), max_tokens))


def greedy_text(prompt, max_tokens):
    return tokenizer().decode(greedy_ids(prompt, max_tokens), skip_special_tokens=True)


def logprobs(prompt):
    """[position, vocabulary]: row i is the distribution of the token after position i."""
    import torch

    with torch.inference_mode():
        return model()(torch.tensor([_as_ids(prompt)])).logits[0].log_softmax(-1)


def _as_ids(prompt):
    return tuple(tokenizer().encode(prompt) if isinstance(prompt, str) else prompt)


@cache
def _greedy_ids(prompt, max_tokens):
    import torch

    ids = torch.tensor([prompt])
    output = model().generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_tokens
    )
    return tuple(output[0, len(prompt) :].tolist())


@cache
def _folder():
    from despina.models.weights.checkpoint import locate

    return locate(SMOLLM, with_weights=True, on_progress=lambda _: None)
