#!/usr/bin/env python3
"""How many drafts are still accepted when a drafter's output head is rounded.

Usage: draft_head.py
SmolLM2-135M drafts at each position of answers that SmolLM2-360M wrote. As in the engine, both
sample with the same Gumbel noise, and a draft is accepted if it is the target's token.
"""

from collections import Counter

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from despina.kernels.quantised import quantise

TARGET, DRAFTER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPERATURES = 0.0, 0.8
QUESTIONS = [
    "Explain how a bicycle's gears work.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell me a story about a lighthouse.",
    "What caused the French Revolution?",
    "Plan three days in Lisbon.",
    "How do I make bread?",
    "Solve 3x+5=20 step by step, then two harder ones.",
    "Write an email that asks for a refund.",
    "Compare TCP and UDP.",
    "Why is the sky blue?",
    "Write a SQL query for the top customers and explain it.",
    "Give advice for a first marathon.",
]


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    target, drafter = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for name in (TARGET, DRAFTER)
    )
    tokenizer = AutoTokenizer.from_pretrained(DRAFTER, padding_side="left")
    chats = [[{"role": "user", "content": each}] for each in 2 * QUESTIONS]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    written = target.generate(**prompts, max_new_tokens=200, do_sample=True, temperature=0.7)
    stored = drafter.lm_head.weight
    heads = {"as stored": stored} | {x: quantise(stored, x).dequantised() for x in ("int8", "int4")}
    accepted, positions = Counter(), 0
    for row, mask in zip(written, prompts["attention_mask"], strict=True):
        prompt, answer = row[: len(mask)][mask.bool()], row[len(mask) :]
        answer = answer[(answer == tokenizer.eos_token_id).cumsum(0) == 0]
        tokens, first = torch.cat([prompt, answer])[None], len(prompt) - 1
        logits = target(tokens).logits[0, first:]
        hidden = drafter.model(tokens).last_hidden_state[0, first:]
        gumbel = -torch.rand_like(logits).log().neg().log()
        positions += len(logits)
        for name, head in heads.items():
            guessed = hidden @ head.T
            for temperature in TEMPERATURES:
                wanted, drafted = ((x + temperature * gumbel).argmax(1) for x in (logits, guessed))
                accepted[name, temperature] += int((drafted == wanted).sum())
    print(f"Accepted at {positions} positions:")
    for (name, temperature), count in accepted.items():
        print(f"  {name}, at temperature {temperature}: {count / positions:.1%}")


if __name__ == "__main__":
    main()
