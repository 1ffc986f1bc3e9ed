#!/usr/bin/env python3
"""Where one step's time goes on the GPU, kernel by kernel, with random weights.

Usage: profile_step.py MODEL_FOLDER [--streams 1,16] [--context 640] [--mixed] [--quantization KIND]
With PDL, kernels overlap, so each is charged the time from the end of the one before to its own.
For a mixture, it also gives the mean number of experts that a layer read.
"""

import argparse
import json
import random
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from despina.engine.engine import Engine
from despina.engine.execute.graphs import Eager, Graphs
from despina.engine.startup import Startup
from despina.kernels.cuda import CudaBackend
from despina.models.group import Group
from despina.models.specs.experts import ExpertsSpec, mixtures_of
from despina.protocol.generation import GenerateRequest, Sampling
from despina.protocol.settings import EngineSettings

STEPS = 8
LONG_PROMPT = 3800


def request(prompt: int, output: int) -> GenerateRequest:
    ids = random.choices(range(300, 30000), k=prompt)
    return GenerateRequest(ids, Sampling(max_tokens=output, temperature=0))


def kernels_of(engine: Engine, steps: int) -> list[dict]:
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(steps):
            engine.advance()
        torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        trace.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    return sorted((x for x in events if x.get("cat") == "kernel"), key=lambda x: x["ts"] + x["dur"])


def report(title: str, kernels: list[dict], steps: int) -> None:
    """GEMMs that share a name are told apart by their grids, and by what they follow."""
    times, ended, before = defaultdict(list), kernels[0]["ts"], ""
    for each in kernels:
        name = f"{each['name'][:32]} {each['args']['grid'][0]}"
        times[name, before].append(each["ts"] + each["dur"] - ended)
        ended, before = each["ts"] + each["dur"], name
    total = sum(map(sum, times.values()))
    print(f"{title}: {total / steps / 1000:.2f} ms a step")
    for (name, before), spans in sorted(times.items(), key=lambda each: -sum(each[1])):
        if sum(spans) > 0.004 * total:
            share, mean = sum(spans) / total, sum(spans) / len(spans)
            print(
                f"  {share:5.1%} {len(spans) / steps:3.0f} x {mean:6.1f} us  {name}, after {before}"
            )


def report_experts(engine: Engine, mixture: ExpertsSpec) -> None:
    """Of one more step, which runs without its graph so that its routes can be seen."""
    layers, route = [], CudaBackend.route

    def watched(*args):
        routes = route(*args)
        layers.append(routes.experts[routes.experts >= 0])
        return routes

    with (
        mock.patch.object(CudaBackend, "route", watched),
        mock.patch.object(Graphs, "run", Eager.run),
    ):
        while not layers:
            engine.advance()
    count, rows = mixture.num_experts, len(layers[0]) // mixture.top_k
    read = statistics.mean(len(x.unique()) for x in layers if len(x) == len(layers[0]))
    even = count * (1 - (1 - mixture.top_k / count) ** rows)
    print(f"  {rows} rows read {read:.1f} of {count} experts. E(1-(1-k/E)^rows) is {even:.1f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--streams", default="1,16", help="0 is one step of a prompt")
    parser.add_argument("--context", type=int, default=640)
    parser.add_argument("--mixed", action="store_true", help="a long prompt joins the streams")
    parser.add_argument("--quantization")
    args = parser.parse_args()
    settings = EngineSettings(load_format="dummy", max_seq_len=4096, quantization=args.quantization)
    startup = Startup(args.model, settings)
    engine = startup.engine(startup.runner(Group()))
    for streams in map(int, args.streams.split(",")):
        for each in range(streams):
            engine.submit(0, each, request(args.context, 2000))
        while streams and (engine.scheduler.stats.waiting or engine.scheduler.stats.prefilling):
            engine.advance()
        if args.mixed or not streams:
            engine.submit(0, streams, request(LONG_PROMPT, 1))
        steps = STEPS if streams else 1
        report(f"{streams} streams" if streams else "A prompt", kernels_of(engine, steps), steps)
        if mixture := next(mixtures_of(startup.spec), None):
            if not streams:
                engine.submit(0, 1, request(args.context, 1))
            report_experts(engine, mixture)
        engine.cancel(0)
        while engine.advance() is not None:
            pass


if __name__ == "__main__":
    main()
