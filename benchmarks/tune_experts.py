#!/usr/bin/env python3
"""Look for better tiles than those that despina chooses for a mixture's experts on this GPU.

Usage: tune_experts.py MODEL_FOLDER [--rows 1,64] [--quantization KIND]
Each figure is the microseconds of a whole feed-forward, in a graph of several, with one GEMM's tile
changed. The rows are random, so they spread evenly over the experts.
"""

import argparse
import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import triton
from tune_tiles import DEVICE, first_graph

from despina.kernels.cuda import CudaBackend, compiling_ahead
from despina.kernels.cuda.experts import tiles
from despina.kernels.cuda.linear.tiles import Tile
from despina.kernels.interface import Batch
from despina.models.config import read_config
from despina.models.group import Group
from despina.models.native import NativeDecoder
from despina.models.sizes import quantization_of
from despina.models.weights.loader import Loader
from despina.models.weights.sources import DummyWeights
from despina.protocol.settings import EngineSettings

LAYERS = 4  # So that none is still in the L2 cache when its turn comes.
ROUNDS = 2
MAX_ROWS = 8192


class Mixtures:
    def __init__(self, folder: Path, quantization: str | None) -> None:
        spec = read_config(folder)
        spec = replace(spec, layers=spec.layers[-LAYERS:], vocab_size=MAX_ROWS)
        self.ops = CudaBackend(DEVICE, torch.bfloat16, MAX_ROWS, 1)
        form = quantization_of(spec, EngineSettings(quantization=quantization))
        load = Loader(
            spec, DummyWeights(DEVICE, torch.bfloat16), self.ops, Group(), form, 4096, 1, Group()
        )
        self.layers = NativeDecoder(load).layers
        table = 8 * torch.randn(MAX_ROWS, spec.hidden_size, device=DEVICE, dtype=torch.bfloat16)
        self.table = self.ops.projection(table, None)
        self.numbers = torch.arange(MAX_ROWS, dtype=torch.int32, device=DEVICE)
        self.slots = torch.zeros_like(self.numbers)

    def run(self, rows: int, changes: dict[str, Tile], rounds: int = 1) -> dict[str, Tile]:
        """Gives the tile that each GEMM had."""
        used, usual, numbers = {}, tiles.choose_tile, self.numbers

        def choose(card, stack, per_expert, is_first, is_fp8):
            name = "gate_up" if is_first else "down"
            used[name] = changes.get(name) or usual(card, stack, per_expert, is_first, is_fp8)
            return used[name]

        batch = Batch(self.slots[:rows], numbers[:rows], numbers, True, numbers[None], numbers)
        with mock.patch.object(tiles, "choose_tile", choose):
            stream = self.ops.embed(batch, self.table, self.layers[0].mixer.next_norm)
            for layer in self.layers * rounds:
                stream = layer.feed_forward.forward(stream)
        return used

    def microseconds(self, rows: int, changes: dict[str, Tile]) -> float:
        self.run(rows, changes)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(first_graph().pool())
        self.run(rows, changes, ROUNDS)
        graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        spans = map(torch.cuda.Event.elapsed_time, events, events[1:])
        return 1e3 * statistics.median(spans) / (LAYERS * ROUNDS)


def candidates(tile: Tile) -> Iterator[Tile]:
    """Those that differ from `tile` in one way."""
    others = {
        "block_m": [x for x in (tile.block_m // 2, tile.block_m * 2) if 16 <= x <= 256],
        "block_n": [x for x in (tile.block_n // 2, tile.block_n * 2) if 16 <= x <= 128],
        "stages": [x for x in (tile.stages - 1, tile.stages + 1, tile.stages + 3) if x >= 2],
        "warps": [tile.warps // 2, tile.warps * 2],
        "tma": [not tile.tma],
        "late_trigger": [not tile.late_trigger],
    }
    yield from (replace(tile, **{name: x}) for name, values in others.items() for x in values)


def tune(mixtures: Mixtures, rows: int) -> None:
    with compiling_ahead():
        chosen = mixtures.run(rows, {})
        for name, tile in chosen.items():
            for each in candidates(tile):
                mixtures.run(rows, {name: each})
    print(f"{rows} rows: {mixtures.microseconds(rows, {}):.1f}")
    for name, tile in chosen.items():
        times = {}
        for each in candidates(tile):
            with suppress(triton.OutOfResources):
                times[each] = mixtures.microseconds(rows, {name: each})
        print(f"  {name} has {tile}. Instead:")
        for each in sorted(times, key=times.get)[:3]:
            print(f"    {times[each]:.1f} {each}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rows", default="1,16,256,4096")
    parser.add_argument("--quantization")
    args = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    mixtures = Mixtures(args.model, args.quantization)
    for rows in map(int, args.rows.split(",")):
        tune(mixtures, rows)


if __name__ == "__main__":
    main()
