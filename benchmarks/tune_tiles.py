#!/usr/bin/env python3
"""Time the GPU's product kernel with many tiles, beside cuBLAS and the tile that despina chooses.

Usage: tune_tiles.py [--models A,B] [--rows 1,64] [--json FILE]
Each figure is microseconds for one launch in a graph of chained launches, from a cold L2 cache.
"""

import argparse
import itertools
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch
import triton
from shapes import SHAPES

from despina.kernels.cuda import Card, CudaBackend, compiling_ahead, tiles
from despina.kernels.cuda.tiles import Tile
from despina.kernels.interface import Batch

MAX_ROWS = 8192
CHOSEN = tiles.choose_tile


def products(model: str) -> dict[str, tuple[int, int]]:
    _, _, hidden, inner, heads, kv_heads, *_ = SHAPES[model]
    return {
        "qkv": (hidden + 2 * kv_heads * hidden // heads, hidden),
        "out": (hidden, hidden),
        "gate_up": (2 * inner, hidden),
        "down": (hidden, inner),
    }


def candidates(card: Card, rows: int, columns: int, depth: int) -> Iterator[Tile]:
    tallest = max(16, triton.next_power_of_2(rows))
    heights = {min(tallest, 128), min(max(tallest // 2, 16), 128), min(tallest, 64)}
    for height, width, step, splits, tma in itertools.product(
        heights, (16, 32, 64, 128, 256), (64, 128, 256), (1, 2, 4, 8), {False, card.hopper}
    ):
        programs = triton.cdiv(rows, height) * triton.cdiv(columns, width) * splits
        stage_bytes = 2 * (height + width) * step
        if (
            not 50 <= programs <= card.processors * (3 if splits > 1 else 8 if rows < 512 else 999)
            or not 6000 <= stage_bytes <= 50000
            or (tma and width < 64)
            or (height > 32 and width < 32)
            or (height > 64 and card.hopper and not tma)
            or (height * width > 8192 and splits > 2)
            or depth < 2 * splits * step
            or (rows > 1024 and height * width < 16384)
        ):
            continue
        prefetch = min(2**22 // (columns * splits) // 64 * 64, depth) if card.hopper else 0
        late = card.hopper and height > 16
        for room in (card.shared_bytes // 3, card.shared_bytes // 2, card.shared_bytes - 20000):
            if (stages := min(room // stage_bytes, 8)) >= 3:
                warps = 8 if height * width >= 16384 else 4
                yield Tile(height, width, step, stages, warps, splits, tma, late, prefetch)


@cache
def backend() -> CudaBackend:
    torch.cuda.set_stream(torch.cuda.Stream())
    return CudaBackend(torch.device("cuda"), torch.bfloat16, MAX_ROWS, 1)


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def operation(kind: str, rows: int, columns: int, depth: int, copies: int) -> Callable[..., None]:
    """Runs the product on each of `copies` weights, with the given tile."""
    ops, width = backend(), depth if kind == "gate_up" else columns
    weights = [ops.projection(random(columns, depth) / depth, None) for _ in range(copies)]
    x, norm = random(rows, depth), ops.norm(random(width), 1e-6)
    numbers = torch.arange(rows, dtype=torch.int32, device="cuda")
    batch = Batch(numbers * 0, numbers, numbers, False, numbers[None], numbers)
    stream = ops.embed(batch, ops.projection(random(rows, width), None), norm)

    def run(tile: Tile | None) -> None:
        with mock.patch.object(tiles, "choose_tile", lambda *_: tile):
            for weight in weights:
                if kind == "gate_up":
                    ops.swiglu(stream, weight)
                else:
                    ops.project_add(x, weight, stream, norm)

    return run


def compile_tile(job: tuple[str, Tile]) -> None:
    kind, tile = job
    with suppress(Exception), compiling_ahead():  # `microseconds` reports it.
        operation(kind, tile.rows, 1024, 1024, 1)(tile)


@cache
def ballast() -> torch.Tensor:
    return torch.zeros(2**25, device="cuda")


def microseconds(work: Callable[[], object]) -> float:
    work()
    graph, times = torch.cuda.CUDAGraph(), []
    graph.capture_begin(first_graph().pool())
    work()
    graph.capture_end()
    for _ in range(3):
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        ballast().sum()
        begin.record()
        graph.replay()
        end.record()
        times.append((begin, end))
    end.synchronize()
    return 1e3 * min(begin.elapsed_time(end) for begin, end in times)


@cache
def first_graph() -> torch.cuda.CUDAGraph:
    """Keeps alive the memory pool that all later graphs share."""
    graph, target = torch.cuda.CUDAGraph(), ballast()
    graph.capture_begin()
    target.sum()
    graph.capture_end()
    return graph


def this_card() -> Card:
    return Card.of(torch.device("cuda"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="qwen2.5-0.5b,llama-3.1-8b,qwen2.5-14b")
    parser.add_argument("--rows", default="1,32,64,128,256,512,4096")
    parser.add_argument("--json", type=Path, help="write every timing to this file")
    args = parser.parse_args()
    with multiprocessing.get_context("fork").Pool(os.cpu_count()) as workers:
        card = workers.apply(this_card)
        cases = {
            (model, kind, rows): (shape, set(candidates(card, rows, *shape)))
            for model in args.models.split(",")
            for kind, shape in products(model).items()
            for rows in map(int, args.rows.split(","))
        }
        jobs = {
            ("gate_up" if kind == "gate_up" else "out", Tile(*astuple(tile)[:-1], 64 * card.hopper))
            for (_, kind, _), (_, found) in cases.items()
            for tile in found
        }
        print(f"Compiling {len(jobs)} kernels", flush=True)
        workers.map(compile_tile, jobs, chunksize=4)
    results = []
    for (model, kind, rows), (shape, found) in cases.items():
        copies = 3 if rows > 1024 else 16 if shape[0] * shape[1] < 2**24 else 6
        run, chosen, timings = operation(kind, rows, *shape, copies), CHOSEN(card, rows, *shape), {}
        for tile in {None, chosen, *found}:
            with suppress(triton.OutOfResources):
                timings[tile] = microseconds(partial(run, tile)) / copies
        best = min(timings, key=timings.get)
        print(
            f"{model} {kind} rows={rows}: cuBLAS {timings[None]:.1f}, "
            f"chosen {timings[chosen]:.1f}, best {timings[best]:.1f} {best and astuple(best)}",
            flush=True,
        )
        results += [
            (model, kind, rows, t and astuple(t), round(us, 2)) for t, us in timings.items()
        ]
        if args.json:
            args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
