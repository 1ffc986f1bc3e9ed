#!/usr/bin/env python3
"""Start a server, and mix all routes, cancellations, bad requests and killed workers.

Usage: soak.py [--seconds N] [--users N] [--kills N] [--inexact] -- ARGUMENTS OF `despina serve`

Each route's greedy answers are learnt from the quiet server. Workers are killed in the first half,
so that the second shows whether memory grows. The exit status is 1 if a request hangs, ends twice
or fails without cause, if an answer is wrong, if memory grows, or if a KV block stays in use.
"""

import argparse
import asyncio
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import aiohttp
import numpy as np
import psutil
import tritonclient.grpc.aio as grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

PROMPTS = [f"{'one two three ' * count}and then" for count in (0, 2, 9, 25)]
TOKENS = 12
HANG_S = 180
MOST_GROWTH_MB = 32
BAD_BODIES = [
    b"{",
    b"[" * 5000,
    b'{"prompt": "a", "text_input": "a", "max_tokens": -1}',
    b'{"prompt": [999999999], "text_input": 7}',
    b'{"prompt": "a", "guided_regex": "(", "text_input": [[1], 2]}',
    b"\xff\xfe\x00",
]


class Refused(Exception):
    pass


class Client:
    """Each route gives the text and the number of ends that it saw."""

    def __init__(self, http, triton):
        self.http, self.triton = http, triton
        self.routes = {
            "completion": partial(self.openai, {}),
            "completion stream": partial(self.openai, {"stream": True}),
            "chat stream": partial(self.openai, {"stream": True, "messages": None}),
            "grammar": partial(self.openai, {"guided_regex": "[a-z ]{5,30}"}),
            "beams": partial(self.openai, {"use_beam_search": True, "best_of": 2}),
            "generate": partial(self.generate, "generate"),
            "generate_stream": partial(self.generate, "generate_stream"),
            "infer": self.infer,
            "grpc": self.grpc,
            "grpc stream": self.grpc_stream,
        }

    async def post(self, route, body):
        async with self.http.post(route, json=body) as reply:
            text = await reply.text()
        lines = text.split("\n\n")[:-1] if text.startswith("data: ") else [text]
        events = [json.loads(x.removeprefix("data: ")) for x in lines if x != "data: [DONE]"]
        if errors := [each["error"] for each in events if "error" in each]:
            assert len(errors) == 1 and "error" in events[-1], events
            raise Refused(errors[0])
        return events, lines.count("data: [DONE]")

    async def openai(self, options, prompt):
        body = {"max_tokens": TOKENS, "temperature": 0, "prompt": prompt} | options
        if "messages" in body:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        events, done = await self.post(f"/v1/{'chat/' * ('messages' in body)}completions", body)
        assert done == ("stream" in body)
        choices = [each["choices"][0] for each in events]
        text = "".join(
            each.get("text") or each.get("delta", {}).get("content", "") for each in choices
        )
        return text, sum(bool(each["finish_reason"]) for each in choices)

    async def generate(self, route, prompt):
        body = {"text_input": prompt, "max_tokens": TOKENS, "stream": route != "generate"}
        events, _ = await self.post(f"/v2/models/ensemble/{route}", body)
        return "".join(each["text_output"] for each in events), 1

    async def infer(self, prompt):
        given = [("text_input", "BYTES", prompt), ("max_tokens", "INT32", TOKENS)]
        inputs = [{"name": a, "datatype": b, "shape": [1, 1], "data": [c]} for a, b, c in given]
        events, _ = await self.post("/v2/models/ensemble/infer", {"inputs": inputs})
        return events[0]["outputs"][0]["data"][0], len(events)

    async def grpc(self, prompt):
        return text_of(await self.triton.infer("ensemble", tensors(prompt, stream=False))), 1

    async def grpc_stream(self, prompt):
        async def one_request():
            given = {"model_name": "ensemble", "inputs": tensors(prompt, stream=True)}
            yield given | {"enable_empty_final_response": True}

        replies = self.triton.stream_infer(one_request())
        try:
            pairs = [pair async for pair in replies]
        finally:
            replies.cancel()
        if errors := [error for _, error in pairs if error]:
            assert len(errors) == 1 and pairs[-1][1], pairs
            raise errors[0]
        finals = [x.get_response().parameters["triton_final_response"].bool_param for x, _ in pairs]
        return "".join(text_of(each) for each, _ in pairs), sum(finals)

    async def metric(self, pattern):
        async with self.http.get("/metrics") as reply:
            return sum(map(float, re.findall(rf"^{pattern}.* (\S+)$", await reply.text(), re.M)))

    async def is_ready(self):
        async with self.http.get("/v2/health/ready") as reply:
            return reply.status == 200


def tensors(prompt, stream):
    values = np.array([[prompt]], object), np.int32([[TOKENS]]), np.array([[stream]])
    return [
        grpc.InferInput(name, [1, 1], np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in zip(("text_input", "max_tokens", "stream"), values, strict=True)
    ]


def text_of(result):
    found = result.as_numpy("text_output")
    return "" if found is None else found.flat[0].decode()


class Soak:
    def __init__(self, client, server, args):
        self.client, self.server, self.args = client, server, args
        self.counts, self.faults, self.answers = Counter(), [], {}
        self.random, self.disturbed_at = random.Random(0), 0.0

    async def learn(self):
        """A route that the target refuses, as a decoupled model does unary ones, is left out."""
        for name, route in self.client.routes.items():
            with suppress(Refused, InferenceServerException):
                self.answers[name] = [(await route(prompt))[0] for prompt in PROMPTS]
        assert {"completion", "grpc stream"} <= self.answers.keys(), self.answers

    async def use(self, end):
        while time.monotonic() < end:
            act = self.random.choices([self.ask, self.cancel, self.send_bad], [7, 2, 1])[0]
            try:
                await asyncio.wait_for(act(), HANG_S)
            except Exception as error:
                self.faults.append(f"{act.__name__}: {error!r}"[:300])

    async def ask(self):
        name, index = self.random.choice(list(self.answers)), self.random.randrange(len(PROMPTS))
        began = time.monotonic()
        try:
            text, ends = await self.client.routes[name](PROMPTS[index])
        except (Refused, InferenceServerException) as error:
            assert self.disturbed_at >= began, (name, error)
            self.counts["failed while a worker was down"] += 1
            return await asyncio.sleep(0.5)
        assert ends == 1, (name, ends)
        assert self.args.inexact or text == self.answers[name][index], (name, text)
        self.counts["answered"] += 1

    async def cancel(self):
        route = self.client.routes[self.random.choice(list(self.answers))]
        fresh = f"{self.random.random()} {self.random.choice(PROMPTS)}"
        with suppress(TimeoutError, Refused, InferenceServerException):
            await asyncio.wait_for(route(fresh), 10 ** self.random.uniform(-3, 0))
        self.counts["cancelled"] += 1

    async def send_bad(self):
        route = self.random.choice(["/v1/completions", "/v2/models/ensemble/generate_stream"])
        began, body = time.monotonic(), self.random.choice(BAD_BODIES)
        async with self.client.http.post(route, data=body) as reply:
            assert reply.status == 400 or self.disturbed_at >= began, (
                route,
                body[:60],
                reply.status,
            )
        self.counts["bad"] += 1

    async def kill(self, span_s):
        began = time.monotonic()
        for turn in range(1, self.args.kills + 1):
            await asyncio.sleep(began + span_s * turn / (self.args.kills + 1) - time.monotonic())
            workers = [each for each in self.server.children(recursive=True) if is_worker(each)]
            self.disturbed_at = float("inf")
            sorted(workers, key=psutil.Process.create_time)[0].kill()  # So that each has its turn.
            await asyncio.sleep(0.5)
            await until(self.client.is_ready)
            self.disturbed_at = time.monotonic()
            self.counts["workers killed"] += 1

    async def weigh(self, span_s):
        """In MB, at the start of the span and at its end."""
        samples = []
        for _ in range(12):
            await asyncio.sleep(span_s / 12)
            family = [self.server, *filter(is_worker, self.server.children(recursive=True))]
            samples.append([sum(each.memory_info().rss for each in family) / 1e6, gpu_mb(family)])
        return [np.median(part, 0).round().tolist() for part in (samples[:3], samples[-3:])]

    async def run(self):
        await self.learn()
        half_s, end = self.args.seconds / 2, time.monotonic() + self.args.seconds
        users = asyncio.gather(*(self.use(end) for _ in range(self.args.users)))
        await self.kill(half_s)
        await asyncio.sleep(end - half_s - time.monotonic())
        memory = await self.weigh(max(end - time.monotonic(), 1))
        await users
        used = partial(self.client.metric, r'nv_trt_llm_kv_cache_block_metrics\{[^}]*"used"')
        with suppress(TimeoutError):
            await until(used, wanted=0, timeout_s=5)
        if max(np.subtract(memory[1], memory[0])) > MOST_GROWTH_MB:
            self.faults.append("Memory grew.")
        if blocks := await used():
            self.faults.append(f"{blocks} blocks are in use.")
        report = {"routes": list(self.answers), **self.counts, "host and GPU MB": memory}
        print(json.dumps(report | {"faults": len(self.faults)}), *self.faults[:20], sep="\n")
        return bool(self.faults)


def is_worker(process):
    with suppress(psutil.Error):
        command = " ".join(process.cmdline())
        return "despina.engine" in command or (
            "python_backend" in command and not process.children()
        )
    return False


def gpu_mb(family):
    if not shutil.which("nvidia-smi"):
        return 0
    query = "nvidia-smi --query-compute-apps=pid,used_memory --format=csv,noheader,nounits"
    used = dict(re.findall(r"(\d+), (\d+)", subprocess.getoutput(query)))
    return sum(int(used.get(str(each.pid), 0)) for each in family)


async def until(ask, wanted=True, timeout_s=HANG_S):
    async with asyncio.timeout(timeout_s):
        while await ask() != wanted:  # noqa: ASYNC110
            await asyncio.sleep(0.1)


async def soak(server, banner, args):
    http, address = (re.search(rf"KServe {x} +(\S+)", banner)[1] for x in ("HTTP", "gRPC"))
    session = aiohttp.ClientSession(http.removesuffix("/v2"))
    async with session, grpc.InferenceServerClient(address) as triton:
        return await Soak(Client(session, triton), psutil.Process(server.pid), args).run()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--kills", type=int, default=12)
    parser.add_argument("--inexact", action="store_true", help="on a GPU, answers may vary")
    parser.add_argument("arguments", nargs="+")
    args = parser.parse_args()
    command = [sys.executable, "-m", "despina", "serve", *args.arguments]
    command += ["--port=0", "--grpc-port=0", "--metrics-port=0", "--drain-seconds=0"]
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        failed, banner = True, ""
        try:
            while "Ctrl-C" not in banner and (line := server.stdout.readline()):
                banner += line
            failed = not banner or asyncio.run(soak(server, banner, args))
        finally:
            server.terminate()
            server.wait()
            log.seek(0)
            if failed := "Traceback" in (logged := log.read()) or failed:
                print(logged[-5000:], file=sys.stderr)
    sys.exit(failed)


if __name__ == "__main__":
    main()
