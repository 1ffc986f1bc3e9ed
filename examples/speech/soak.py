#!/usr/bin/env python3
"""Stream from the speech model many times, and watch for drift and for leaks."""

import argparse
import asyncio
import re
import statistics
import time
import urllib.request

import numpy as np
import psutil
import tritonclient.grpc.aio as triton

TOKENS, SAMPLES_PER_TOKEN = 20, 960


async def speak(client: triton.InferenceServerClient, number: int, abandon: bool) -> float:
    """The seconds that the stream took. An abandoned one asks for far more, and leaves early."""
    text, count = (
        triton.InferInput("text", [1], "BYTES"),
        triton.InferInput("num_tokens", [1], "INT32"),
    )
    text.set_data_from_numpy(np.array([f"Sentence number {number}."], object))
    count.set_data_from_numpy(np.array([750 if abandon else TOKENS], np.int32))

    async def requests():
        yield {"model_name": "speech", "inputs": [text, count]}

    began, samples, replies = time.monotonic(), 0, client.stream_infer(requests())
    async for result, error in replies:
        if error:
            raise error
        if abandon:
            replies.cancel()
            break
        samples += result.as_numpy("waveform").size
    if not abandon and samples != TOKENS * SAMPLES_PER_TOKEN:
        raise SystemExit(f"Stream {number} had {samples} samples.")
    return time.monotonic() - began


def megabytes(grpc_address: str) -> float:
    """Of all of the server's processes."""
    port = int(grpc_address.rpartition(":")[2])
    listeners = (each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN)
    server = psutil.Process(next(each.pid for each in listeners if each.laddr.port == port))
    family = [server, *server.children(recursive=True)]
    return sum(each.memory_full_info().pss for each in family) / 1e6


def used_blocks(metrics_address: str) -> float:
    with urllib.request.urlopen(f"http://{metrics_address}/metrics") as reply:
        return float(re.search(r'kv_cache_block_type="used".*} (\S+)', reply.read().decode())[1])


async def soak(grpc_address: str) -> None:
    async def user(numbers: range, abandons: bool) -> list[float]:
        return [await speak(client, n, abandons and n % 5 == 0) for n in numbers]

    async with triton.InferenceServerClient(grpc_address) as client:
        for start, users in zip(range(0, 700, 100), [1] * 5 + [4] * 2, strict=True):
            shares = [range(start + each, start + 100, users) for each in range(users)]
            times = await asyncio.gather(*(user(share, users > 1) for share in shares))
            median_ms = 1000 * statistics.median(each for share in times for each in share)
            print(
                f"streams {start + 1}-{start + 100}, {users} at a time: median {median_ms:.0f} ms, "
                f"memory {megabytes(grpc_address):.0f} MB",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grpc", default="127.0.0.1:8001")
    parser.add_argument("--metrics", default="127.0.0.1:8002")
    args = parser.parse_args()
    asyncio.run(soak(args.grpc))
    time.sleep(0.5)
    if blocks := used_blocks(args.metrics):
        raise SystemExit(f"{blocks:.0f} KV blocks are still in use.")
    print("No KV block is in use.")


if __name__ == "__main__":
    main()
