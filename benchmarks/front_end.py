#!/usr/bin/env python3
"""Measure the server's front end alone: real routes and detokenising, over a fake engine.

Usage: front_end.py [--streams N] [--step-ms A,B] [--output-tokens N] [--chat KIND]
The fake engine is another process that gives every stream a token each step, and `despina bench`
is a third. When the front end falls behind, it merges tokens into larger chunks.
--chat uses chat completions: plain, or with tools and a reply of text, reasoning or a call.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import select
import socket
import sys
import tempfile
import time
from contextlib import AsyncExitStack, nullcontext
from pathlib import Path

import uvloop
from shapes import END, tokenizer

from despina.api.ports import Endpoint, Endpoints, claim_ports
from despina.api.server import serve
from despina.api.settings import ApiSettings
from despina.cluster.config.plan import replicated
from despina.cluster.routing.client import EngineClient
from despina.cluster.routing.pool import WorkerPool
from despina.cluster.routing.worker import Worker
from despina.protocol import messages
from despina.protocol.generation import EngineInfo, EngineStats
from despina.protocol.latency import Latencies
from despina.protocol.settings import EngineSettings
from despina.repository.builtin import checkpoint_repository
from despina.text.generator import TextGenerator
from despina.text.tokenizer import Tokenizer

VOCAB_SIZE = 128256
LIMITS = dict.fromkeys(["max_seq_len", "max_batch_size", "max_num_tokens", "num_blocks"], 4096)
INFO = EngineInfo(
    architecture="fake",
    device="none",
    kernels="reference",
    dtype="none",
    vocab_size=VOCAB_SIZE,
    block_size=64,
    **LIMITS,
)
TEMPLATE = """{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}
<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"""
TOOLS = {"tools": [{"type": "function", "function": {"name": "write"}}]}
# For each: the request's further fields, and what the engine says before its random words.
CHATS = {
    "plain": ({}, ""),
    "text": (TOOLS, ""),
    "reasoning": (TOOLS, "<think>"),
    "call": (TOOLS, '<tool_call>{"name": "write", "arguments": {"text": "'),
}


def fake_engine(server: socket.socket, step_s: float, opening: list[int]) -> None:
    reader, owed, next_step = messages.MessageReader(messages.ToEngine), {}, 0.0
    words = random.choices(range(300, VOCAB_SIZE), k=2**16)
    server.sendall(messages.encode(messages.Ready(INFO)))
    while True:
        wait_s = max(next_step - time.monotonic(), 0) if owed else None
        if select.select([server], [], [], wait_s)[0]:
            for message in reader.feed(server.recv(2**20)):
                if isinstance(message, messages.Submit):
                    owed[message.first_id] = message.request.sampling.max_tokens
                    ids = [message.first_id] * len(opening)
                    server.sendall(
                        messages.encode(messages.StepOutput(EngineStats(), ids, opening))
                    )
        if owed and time.monotonic() >= next_step:
            next_step = max(next_step + step_s, time.monotonic())
            start = random.randrange(len(words) - len(owed))
            finished = {each: "length" for each, left in owed.items() if left == 1}
            step = messages.StepOutput(
                EngineStats(), list(owed), words[start : start + len(owed)], finished
            )
            server.sendall(messages.encode(step))
            owed = {each: left - 1 for each, left in owed.items() if left > 1}


async def measure(words: Tokenizer, args: argparse.Namespace, step_ms: float) -> None:
    fields, opening = CHATS[args.chat or "plain"]
    ours, theirs = socket.socketpair()
    spawn = multiprocessing.get_context("spawn")
    opening_ids = await words.encode(opening)
    engine = spawn.Process(
        target=fake_engine, args=(theirs, step_ms / 1000, opening_ids), daemon=True
    )
    engine.start()
    client, latencies = EngineClient(messages.Address("", 0), 0), Latencies()
    await client.connect(ours)
    plan = replicated("fake", EngineSettings())
    worker = Worker(plan.workers[0], lambda: nullcontext(client), latencies)
    with claim_ports(Endpoints(*[Endpoint("127.0.0.1", 0)] * 2)) as ports:
        async with worker.running(), AsyncExitStack() as stack:
            pool = WorkerPool(plan, [worker], latencies)
            repository = checkpoint_repository(["fake"], TextGenerator(words, pool))
            await stack.enter_async_context(serve(repository, ports, ApiSettings()))
            urls = {"SSE": f"http://{ports.http.address}", "gRPC": f"grpc://{ports.grpc.address}"}
            urls = {args.chat: f"{urls['SSE']}/v1/chat/completions"} if args.chat else urls
            for name, url in urls.items():
                cpu_s = time.process_time()
                report = await bench(url, args, fields)
                cpu_s = time.process_time() - cpu_s
                tokens = 2 * args.streams * args.output_tokens  # The opening came in one chunk.
                print(
                    f"{name:9} offered {args.streams / step_ms * 1000:8,.0f} tokens/s, "
                    f"delivered {report['output_tokens_per_s']:8,.0f} "
                    f"at {report['tokens_per_chunk']:.1f} a chunk; "
                    f"{tokens / cpu_s:,.0f} tokens a CPU-second of the front end",
                    flush=True,
                )
    engine.kill()


async def bench(url: str, args: argparse.Namespace, fields: dict) -> dict:
    flags = f"--concurrency {args.streams} --requests {2 * args.streams}"
    flags += f" --output-tokens {args.output_tokens}"
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "despina", "bench", url, *flags.split(), "--json", "-"),
        *["--extra-body", json.dumps(fields)] * bool(fields),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    report, log = await process.communicate()
    if process.returncode:
        raise SystemExit(log.decode())
    return json.loads(report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--step-ms", default="5,1,0.1")
    parser.add_argument("--output-tokens", type=int, default=1000)
    parser.add_argument("--chat", choices=CHATS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer(VOCAB_SIZE).save(f"{folder}/tokenizer.json")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
        settings["chat_template"] = TEMPLATE
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        parser_name = "qwen3" if args.chat and args.chat != "plain" else "none"
        words = Tokenizer.load(Path(folder), EngineSettings(reasoning_parser=parser_name))
    for step_ms in args.step_ms.split(","):
        uvloop.run(measure(words, args, float(step_ms)))


if __name__ == "__main__":
    main()
