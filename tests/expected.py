"""What `transformers` makes of SmolLM2 in fp32: the answers that despina must give.

A `checkpoint` stands in for its weights, and must have its tokenizer.
"""

from functools import cache

from checkpoints import SMOLLM, downloaded

CAPITAL = "The capital of France is"
DAYS = "Monday, Tuesday, Wednesday,"
COUNT = "1, 2, 3, 4,"


@cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(downloaded(SMOLLM))


@cache
def model(checkpoint):
    import torch
    from transformers import AutoModelForCausalLM

    folder = checkpoint or downloaded(SMOLLM)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def greedy_ids(prompt, max_tokens, checkpoint=None):
    """The new tokens after a prompt of text or ids, up to and including an EOS."""
    return list(_greedy_ids(_as_ids(prompt), max_tokens, checkpoint))


def greedy_text(prompt, max_tokens, checkpoint=None):
    return tokenizer().decode(greedy_ids(prompt, max_tokens, checkpoint), skip_special_tokens=True)


def logprobs(prompt):
    """[position, vocabulary]: row i is the distribution of the token after position i."""
    import torch

    with torch.inference_mode():
        return model(None)(torch.tensor([_as_ids(prompt)])).logits[0].log_softmax(-1)


def _as_ids(prompt):
    return tuple(tokenizer().encode(prompt) if isinstance(prompt, str) else prompt)


@cache
def _greedy_ids(prompt, max_tokens, checkpoint):
    import torch

    ids = torch.tensor([prompt])
    output = model(checkpoint).generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_tokens
    )
    return tuple(output[0, len(prompt) :].tolist())
