#!/usr/bin/env python3
"""Time what a KV hand-off adds to the first token. Usage: handoff.py CONTEXT_URL PROXY_URL [TOKENS]

Both URLs are of one idle cluster. Fresh prompts go in turn to its context worker alone, and
through the proxy.
"""

import json
import random
import statistics
import sys
import time
import urllib.request

ROUNDS = 20


def first_token_ms(url: str, tokens: int) -> float:
    prompt = random.choices(range(300, 30000), k=tokens)
    body = json.dumps({"prompt": prompt, "max_tokens": 2, "stream": True}).encode()
    began = time.perf_counter()
    with urllib.request.urlopen(f"{url}/v1/completions", body) as reply:
        reply.readline()
        elapsed_s = time.perf_counter() - began
        reply.read()
    return 1000 * elapsed_s


def main(context: str, proxy: str, tokens: str = "3800") -> None:
    rounds = [
        [first_token_ms(url, int(tokens)) for url in (context, proxy)] for _ in range(ROUNDS + 2)
    ]
    alone, handed = map(statistics.median, zip(*rounds[2:], strict=True))
    print(f"first token of {tokens}: {alone:.1f} ms alone, {handed:.1f} ms through a hand-off")
    with urllib.request.urlopen(f"{proxy}/metrics") as reply:
        print(*(line.decode() for line in reply if b"disaggregated_serving_type" in line), sep="")


if __name__ == "__main__":
    main(*sys.argv[1:])
