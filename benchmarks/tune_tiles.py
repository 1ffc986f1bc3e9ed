#!/usr/bin/env python3
"""Look for better tiles than those that despina chooses for a model's GEMMs on this GPU.

Usage: tune_tiles.py [--models A,B:int4] [--rows 1,64] [--context 640]
With PDL, kernels overlap, so a tile cannot be judged alone. Each figure is the microseconds of a
whole layer, in a graph of several, with one GEMM's tile changed. None is cuBLAS.
From about 256 rows on the card soon reaches its power limit: confirm a gain with race.py.
"""

import argparse
import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import torch
import triton
from shapes import SHAPES

from despina.kernels.cuda import Card, CudaBackend, compiling_ahead
from despina.kernels.cuda.linear import tiles, tiles_hopper
from despina.kernels.cuda.linear.tiles import Tile
from despina.kernels.cuda.linear.tiles_hopper import HopperTile
from despina.kernels.interface import AttentionParams, Batch, Norm, Projection, Spans
from despina.kernels.quantised import quantise

DEVICE = torch.device("cuda")
LAYERS = 24
DISTINCT_BYTES = 2**29  # Of weights, so that none is still in the L2 cache when its turn comes.
MAX_DECODES = 256  # More rows than this are one prompt.
CHOOSERS = "choose_tile", "choose_fp8_tile", "choose_packed_tile"

Choice = Tile | HopperTile | None


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def ints(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.int32)).to(DEVICE)


class Layers:
    def __init__(self, model: str, kind: str, rows: int, context: int) -> None:
        _, _, hidden, inner, heads, kv_heads, *_ = SHAPES[model]
        self.ops = ops = CudaBackend(DEVICE, torch.bfloat16, rows, 1)
        self.heads = AttentionParams(heads, kv_heads, hidden // heads)
        self.shapes = {
            "qkv": (hidden + 2 * kv_heads * self.heads.head_dim, hidden),
            "out": (hidden, hidden),
            "gate_up": (2 * inner, hidden),
            "down": (hidden, inner),
        }

        def projection(shape: tuple[int, int]) -> Projection:
            weight = random(*shape) / 50
            return ops.projection(quantise(weight, kind) if kind else weight, None)

        self.weights = [[projection(shape) for shape in self.shapes.values()]]
        while sum(each.weight.nbytes for x in self.weights for each in x) < DISTINCT_BYTES:
            self.weights.append([projection(shape) for shape in self.shapes.values()])

        count, tokens = (rows, 1) if rows <= MAX_DECODES else (1, rows)
        spans = Spans(*np.array([range(count), [context] * count, [tokens] * count], np.int32))
        length = context + tokens
        tables = np.arange(count * triton.cdiv(length, ops.block_size)).reshape(count, -1)
        self.batch = Batch(
            ints(spans.slots.repeat(tokens)),
            ints(np.tile(np.arange(context, length), count)),
            ints(ops.attention_work(spans, self.heads)),
            tokens == 1,
            ints(np.random.randint(0, 1000, (count, length))),
            ints(tables),
        )
        self.cache = random(
            len(self.weights), tables.size, 2, kv_heads, ops.block_size * self.heads.head_dim
        )
        self.table = ops.projection(random(1000, hidden), None)
        self.norm = Norm(torch.ones(hidden, device=DEVICE), 1e-6)
        self.rope = torch.rand(length, self.heads.head_dim // 2, 2, device=DEVICE)

    def run(
        self, changes: dict[tuple[int, int], Choice], layers: int
    ) -> dict[tuple[int, int], Choice]:
        """Gives the tile that each shape had."""
        used = {}

        def choosing(usual, kind):
            def choose(card, rows, columns, depth, *more):
                tile = changes.get((columns, depth), usual(card, rows, columns, depth, *more))
                used[columns, depth] = tile if isinstance(tile, kind) else None
                return used[columns, depth]

            return choose

        ops, heads, batch, norm = self.ops, self.heads, self.batch, self.norm
        hopper = choosing(tiles_hopper.choose_hopper_tile, HopperTile)
        with (
            mock.patch.multiple(tiles, **{x: choosing(getattr(tiles, x), Tile) for x in CHOOSERS}),
            mock.patch.object(tiles_hopper, "choose_hopper_tile", hopper),
        ):
            stream = ops.embed(batch, self.table, norm)
            for layer in np.arange(layers) % len(self.weights):
                (qkv, out, gate_up, down), pages = self.weights[layer], self.cache[layer]
                queries = ops.qkv(stream, qkv, None, heads, self.rope, pages, batch)
                attended = ops.attend(queries, heads, pages, batch)
                stream = ops.project_add(attended, out, stream, norm)
                stream = ops.project_add(ops.glu(stream, gate_up), down, stream, norm)
        return used

    def microseconds(self, changes: dict[tuple[int, int], Choice]) -> float:
        self.run(changes, 1)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(first_graph().pool())
        self.run(changes, LAYERS)
        graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        return (
            1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / LAYERS
        )


@cache
def first_graph() -> torch.cuda.CUDAGraph:
    """Keeps alive the memory pool that all later graphs share."""
    graph, target = torch.cuda.CUDAGraph(), random(1)
    graph.capture_begin()
    target.sum()
    graph.capture_end()
    return graph


def candidates(tile: Choice, kind: str, rows: int, columns: int) -> Iterator[Choice]:
    """cuBLAS, the Hopper tiles that fill the GPU, and those that differ from `tile` in one way."""
    card = Card.of(DEVICE)
    yield None
    if card.has_wgmma and rows > 16 and kind != "fp8":
        for each in tiles_hopper.hopper_tiles(rows):
            tasks = each.num_tasks(rows, columns)
            if tasks >= 0.6 * card.num_sms and (each.split_k == 1 or tasks <= 4 * card.num_sms):
                yield each
    if isinstance(tile, Tile):
        others = {
            "block_n": [x for x in (tile.block_n // 2, tile.block_n * 2) if 16 <= x <= 128],
            "stages": [x for x in (tile.stages - 2, tile.stages + 2) if x >= 2],
            "split_k": [x for x in (tile.split_k - 1, tile.split_k + 1) if x] * (columns <= 2**14),
            "prefetch": [tile.prefetch * 4],
            "late_trigger": [not tile.late_trigger] * card.hopper,
        }
        yield from (replace(tile, **{name: x}) for name, values in others.items() for x in values)


def tune(model: str, kind: str, rows: int, context: int) -> None:
    layers = Layers(model, kind, rows, context)
    chosen = layers.run({}, 1)
    tried = {x: [*candidates(chosen[x], kind, rows, x[0])] for x in layers.shapes.values()}
    with compiling_ahead():
        for shape, found in tried.items():
            for tile in found:
                layers.run({shape: tile}, 1)
    print(f"{model} {kind} at {rows} rows: {layers.microseconds({}):.1f}")
    for name, shape in layers.shapes.items():
        times = {}
        for tile in tried[shape]:
            with suppress(triton.OutOfResources):
                times[tile] = layers.microseconds({shape: tile})
        print(f"  {name} has {chosen[shape]}. Instead:")
        for tile in sorted(times, key=times.get)[:3]:
            print(f"    {times[tile]:.1f} {tile}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="qwen2.5-0.5b,llama-3.1-8b,llama-2-13b:int4")
    parser.add_argument("--rows", default="1,16,64,256,512")
    parser.add_argument("--context", type=int, default=640)
    args = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    for model, _, kind in (each.partition(":") for each in args.models.split(",")):
        for rows in map(int, args.rows.split(",")):
            tune(model, kind, rows, args.context)


if __name__ == "__main__":
    main()
