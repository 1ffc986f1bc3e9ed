#!/usr/bin/env python3
"""One of race.py's workloads, greedy, by each route of a server that is running.

Usage: routes.py WORKLOAD URL[=MODEL]...
The server has a tokenizer from shapes.py, for which a letter is a token.
"""

import asyncio
import multiprocessing
import random
import string
import sys
import time

from race import CLIENT_PROCESSES, WORKLOADS

from despina.bench import kserve, openai
from despina.bench.plan import parse_url


def client(route, users, count, barrier):
    def prompt(target):
        if target.takes_ids:
            return random.choices(range(300, 30000), k=users.prompt)
        return "".join(random.choices(string.ascii_lowercase, k=users.prompt))

    async def user(target):
        replies = [await target.generate(prompt(target), users.output) for _ in range(users.turns)]
        return sum(each.output_tokens for each in replies)

    async def everyone():
        url, _, model = route.partition("=")
        connect = kserve.connect if url.startswith("grpc") else openai.connect
        async with connect(parse_url(url), model=model or None, api_key=None) as target:
            await target.warm_up(prompt(target), 4)
            await asyncio.to_thread(barrier.wait)
            began = time.monotonic()
            tokens = await asyncio.gather(*(user(target) for _ in range(count)))
            return began, time.monotonic(), sum(tokens)

    return asyncio.run(everyone())


def main(workload, *routes):
    users, *_ = WORKLOADS[workload]
    counts = [len(range(each, users.count, CLIENT_PROCESSES)) for each in range(CLIENT_PROCESSES)]
    with multiprocessing.Manager() as manager, multiprocessing.Pool(len(counts)) as pool:
        for route in routes:
            barrier = manager.Barrier(len(counts))
            shares = pool.starmap(client, [(route, users, count, barrier) for count in counts], 1)
            began, ended, tokens = zip(*shares, strict=True)
            assert sum(tokens) == users.count * users.turns * users.output
            print(f"{workload} {route}: {sum(tokens) / (max(ended) - min(began)):,.0f} tokens/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
