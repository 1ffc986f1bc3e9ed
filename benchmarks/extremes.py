#!/usr/bin/env python3
"""Ever longer prompts, and ever more users at once, for a server on a GPU that is running.

Usage: extremes.py URL. Each line has the memory in use on the GPU afterwards.
"""

import subprocess
import sys

from race import Users, load

from despina.system.descriptors import allow_many_connections


def memory():
    return subprocess.getoutput("nvidia-smi --query-gpu=memory.used --format=csv,noheader")


def main(url):
    allow_many_connections()
    print("At the start:", memory())
    for length in (8000, 16000, 32000):
        run = load(url, "any", f"long{length}", [Users(1, 1, length, 16)])
        print(
            f"{length} tokens: first {run['first_ms']:.0f} ms, then {run['token_ms']:.1f};",
            memory(),
        )
    for count in (500, 1000, 2000):
        run = load(url, "any", f"many{count}", [Users(count, 1, 64, 32)])
        print(f"{count} users: {run['out_tok_s']:,.0f} tokens/s;", memory())


if __name__ == "__main__":
    main(*sys.argv[1:])
