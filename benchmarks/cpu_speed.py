#!/usr/bin/env python3
"""Tokens a second on the CPU, through `despina.LLM`. Usage: cpu_speed.py [QUANTIZATION [MODEL]]

Decode is 64 tokens after a prompt of 128, and prefill is one prompt of 512. Best of three.
"""

import random
import sys
import time

import despina

OUTPUT_TOKENS = 64


def seconds(llm: despina.LLM, prompts: list[list[int]], max_tokens: int) -> float:
    began = time.perf_counter()
    llm.generate(prompts, max_tokens=max_tokens, temperature=0, ignore_eos=True)
    return time.perf_counter() - began


def prompts_of(count: int, length: int) -> list[list[int]]:
    return [random.choices(range(300, 30000), k=length) for _ in range(count)]


def main(quantization: str = "", model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with despina.LLM(
        model, device="cpu", quantization=quantization or None, show_progress=False
    ) as llm:
        for batch in (1, 4, 16):
            prompts = prompts_of(batch, 128)
            seconds(llm, prompts, 1)  # From now on the prompts are in the cache.
            best = min(seconds(llm, prompts, OUTPUT_TOKENS) for _ in range(3))
            print(f"decode, batch {batch}: {batch * OUTPUT_TOKENS / best:.0f}")
        best = min(seconds(llm, prompts_of(1, 512), 1) for _ in range(3))
        print(f"prefill: {512 / best:.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
