#!/usr/bin/env python3
"""How much of the GPU a sleeping engine keeps, and how soon it wakes. Usage: sleep.py MODEL."""

import sys
import time

import pynvml

import despina


def used_gb() -> float:
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used / 1e9


def main(model: str) -> None:
    pynvml.nvmlInit()
    before = used_gb()
    with despina.LLM(model, load_format="dummy", enable_sleep_mode=True) as llm:
        expected = llm.generate("hello", max_tokens=16, seed=0)
        for _ in range(3):
            awake, began = used_gb() - before, time.monotonic()
            llm.sleep()
            asleep, slept = used_gb() - before, time.monotonic()
            llm.wake_up()
            assert llm.generate("hello", max_tokens=16, seed=0) == expected
            print(
                f"From {awake:.1f} GB to {asleep:.2f} GB in {slept - began:.1f} s; "
                f"it answered {time.monotonic() - slept:.1f} s after it was told to wake."
            )


if __name__ == "__main__":
    main(sys.argv[1])
