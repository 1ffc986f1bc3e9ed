#!/usr/bin/env python3
"""Check that a real checkpoint answers as `transformers` does, in fp32 on the CPU.

Usage: same_answers.py [MODEL]. The default is a mixture of experts that is too large for the tests.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import despina

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = "Why is the sky blue?", "Write a Python function that reverses a string."
TOKENS = 32
TOLERANCE = 1e-3  # Of a log-probability.


def main(name: str = MODEL) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    chats = [[{"role": "user", "content": each}] for each in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    with despina.LLM(name, device="cpu", max_seq_len=512, show_progress=False) as llm:
        results = llm.generate(prompts, max_tokens=TOKENS, temperature=0, logprobs=0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    for prompt, result in zip(prompts, results, strict=True):
        logits = model(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1]
        best = logits.log_softmax(-1).max(-1)
        error = (best.values - torch.tensor([x.value for x in result.logprobs])).abs().max()
        print(f"{result.text!r}\n  The largest difference in a log-probability is {error:.1e}.")
        if best.indices.tolist() != result.token_ids or error > TOLERANCE:
            sys.exit("That is not the answer of transformers.")


if __name__ == "__main__":
    main(*sys.argv[1:])
