#!/usr/bin/env python3
"""Time the GPU's product kernel with many tiles, beside cuBLAS and the tile that despina chooses.

Usage: tune_tiles.py [--models A,B] [--rows 1,64] [--json FILE]
A model may end in :int4, :int8, :fp8 (widened weights) or :fp8x (activations in fp8 too).
Each figure is microseconds for one launch in a graph of chained launches, from a cold L2 cache.
"""

import argparse
import itertools
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from unittest import mock

import torch
import triton
from shapes import SHAPES

from despina.kernels.cuda import Card, CudaBackend, compiling_ahead, tiles
from despina.kernels.cuda.tiles import Tile
from despina.kernels.interface import Batch
from despina.kernels.quantised import quantise

MAX_ROWS = 8192
STEPS = {"int4": 256, "int8": 128, "fp8": 128}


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


def quantised_candidates(form: str, rows: int, columns: int, depth: int) -> Iterator[Tile]:
    """For Hopper."""
    tallest = max(8 if form in STEPS else 16, triton.next_power_of_2(rows))
    heights = {tallest} if rows <= 64 else {min(tallest, 256), min(tallest // 2, 128)}
    steps = {STEPS[form]} if form in STEPS else {128, 256}
    for height, (width, warps), stages, splits, step in itertools.product(
        heights,
        [(64, 4), (128, 4), (128, 8)],
        (2, 3, 4, 6),
        (1, 2, 3, 6) if rows <= 256 else (1,),
        steps,
    ):
        programs = triton.cdiv(rows, height) * triton.cdiv(columns, width) * splits
        stage_bytes = 2 * (step * height + 64 * width) if form in STEPS else step * (height + width)
        if (
            programs >= (100 if rows <= 128 else 60)
            and (splits == 1 or programs <= (540 if width == 64 else 270))
            and height * width <= 4096 * warps
            and 60000 <= stages * stage_bytes <= 215000
            and (splits == 1 or programs * height * width <= tiles.MAX_PARTIAL_FLOATS)
        ):
            prefetch = max((2**24 if form == "int4" else 2**23) // (columns * splits) // 256, 1)
            large = height > 16
            yield Tile(height, width, step, stages, warps, splits, large, large, 256 * prefetch)


def chosen_tile(card: Card, form: str, *shape: int) -> Tile | None:
    if form in STEPS:
        return tiles.choose_packed_tile(card, *shape, STEPS[form], STEPS[form] // 64)
    return (tiles.choose_fp8_tile if form else tiles.choose_tile)(card, *shape)


@cache
def backend() -> CudaBackend:
    torch.cuda.set_stream(torch.cuda.Stream())
    return CudaBackend(torch.device("cuda"), torch.bfloat16, MAX_ROWS, 1)


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@lru_cache(maxsize=1)
def weights_of(form: str, columns: int, depth: int, copies: int) -> list:
    weight = random(columns, depth) / depth**0.5
    first = backend().projection(quantise(weight, form.rstrip("x")) if form else weight, None)
    return [replace(first, weight=first.weight.clone()) for _ in range(copies)]


def operation(
    form: str, kind: str, rows: int, columns: int, depth: int, copies: int
) -> Callable[..., None]:
    """Runs the product on each of `copies` weights, with the given tile."""
    ops, width = backend(), depth if kind == "gate_up" else columns
    weights = weights_of(form, columns, depth, copies)
    x, norm = random(rows, depth), ops.norm(random(width), 1e-6)
    numbers = torch.arange(rows, dtype=torch.int32, device="cuda")
    batch = Batch(numbers * 0, numbers, numbers, False, numbers[None], numbers)
    stream = ops.embed(batch, ops.projection(random(rows, width), None), norm)

    def run(tile: Tile | None) -> None:
        choices = {f"choose{which}_tile": lambda *_: tile for which in ("", "_fp8", "_packed")}
        with mock.patch.multiple(tiles, narrows_activations=lambda *_: form == "fp8x", **choices):
            for weight in weights:
                if kind == "gate_up":
                    ops.swiglu(stream, weight)
                else:
                    ops.project_add(x, weight, stream, norm)

    return run


def compile_tile(job: tuple[str, str, Tile]) -> None:
    form, kind, tile = job
    with suppress(Exception), compiling_ahead():  # `microseconds` reports it.
        operation(form, kind, tile.rows, 1024, 1024, 1)(tile)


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
            (model, form, kind, rows): (
                shape,
                set(
                    quantised_candidates(form, rows, *shape)
                    if form
                    else candidates(card, rows, *shape)
                ),
            )
            for model, _, form in (each.partition(":") for each in args.models.split(","))
            for kind, shape in products(model).items()
            for rows in map(int, args.rows.split(","))
        }
        jobs = {
            (
                form,
                "gate_up" if kind == "gate_up" else "out",
                replace(tile, prefetch=64 * card.hopper),
            )
            for (_, form, kind, _), (_, found) in cases.items()
            for tile in found
        }
        print(f"Compiling {len(jobs)} kernels", flush=True)
        workers.map(compile_tile, jobs, chunksize=4)
    results = []
    for (model, form, kind, rows), (shape, found) in cases.items():
        copies = 3 if rows > 1024 else 16 if shape[0] * shape[1] < 2**24 else 6
        run, timings = operation(form, kind, rows, *shape, copies), {}
        chosen = chosen_tile(card, form, rows, *shape)
        for tile in {None, chosen, *found}:
            with suppress(triton.OutOfResources):
                timings[tile] = microseconds(partial(run, tile)) / copies
        best = min(timings, key=timings.get)
        print(
            f"{model} {form} {kind} rows={rows}: cuBLAS {timings[None]:.1f}, "
            f"chosen {timings[chosen]:.1f}, best {timings[best]:.1f} {best and astuple(best)}",
            flush=True,
        )
        results += [
            (model, form, kind, rows, t and astuple(t), round(us, 2)) for t, us in timings.items()
        ]
        if args.json:
            args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
