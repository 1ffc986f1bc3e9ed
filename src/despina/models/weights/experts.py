"""From each way that checkpoints store routed experts to one rank's stacks of them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from despina.kernels.interface import Activation, ExpertWeights, Projection
from despina.kernels.quantised import Matrix, stacked
from despina.models.specs.experts import ExpertsSpec
from despina.models.weights.linear import Axis, interleaved
from despina.models.weights.loader import Loader

_Expert = tuple[Matrix, Matrix]  # Its gate/up, and its down.


def load_experts(
    spec: ExpertsSpec, load: Loader, ours: range, columns: range, activation: Activation
) -> ExpertWeights:
    """`columns` is this rank's share of the width of each of its experts."""
    name = f"{spec.module}.{spec.names.all_down}"
    is_fused = load.weights.has(name) or load.weights.has(f"{name}_blocks")
    read = _from_tensors if is_fused else _from_modules
    experts = (
        [load.rounded(x, is_expert=True) for x in each] for each in read(spec, load, ours, columns)
    )
    gate_ups, downs = zip(*experts, strict=True)
    gate_up_bias, down_bias = _biases(spec, load, ours, columns) if spec.bias else (None, None)

    def stack(matrices: tuple[Matrix, ...], bias: Tensor | None) -> Projection:
        if (weight := stacked(matrices)) is None:
            weight = torch.cat([*map(load.plain, matrices)])
            load.dequantised.append(f"the experts of {spec.module}")
        return load.backend.stack(weight, bias, len(ours))

    return ExpertWeights(
        stack(gate_ups, gate_up_bias),
        stack(downs, down_bias if columns.start == 0 else None),  # A sum takes it only once.
        len(ours),
        activation,
        None if load.group.alone else load.group.all_reduce,
    )


def _from_modules(
    spec: ExpertsSpec, load: Loader, ours: range, columns: range
) -> Iterator[_Expert]:
    hidden, inner, names = Axis.whole(spec.hidden_size), Axis(spec.width, columns), spec.names
    for number in ours:
        *ups, down = (
            f"{spec.module}.{name.format(number)}"
            for name in [names.gate] * spec.gated + [names.up, names.down]
        )
        gate_up = load.joined(interleaved, {x: load.matrix(x, inner, hidden) for x in ups})
        yield gate_up, load.matrix(down, hidden, inner)


def _from_tensors(
    spec: ExpertsSpec, load: Loader, ours: range, columns: range
) -> Iterator[_Expert]:
    hidden, count, weights = spec.hidden_size, spec.num_experts, load.weights
    gate_up, down = (f"{spec.module}.{x}" for x in (spec.names.all_gate_up, spec.names.all_down))
    shapes = {gate_up: ((1 + spec.gated) * spec.width, hidden), down: (hidden, spec.width)}
    # With a gate, at most one of the two is square.
    is_transposed = any(
        n != k and weights.has(name, (count, k, n)) for name, (n, k) in shapes.items()
    )

    def whole(name: str, number: int) -> Matrix:
        if packed := weights.quantised(name, shapes[name], number):
            return packed
        shape = shapes[name][::-1] if is_transposed else shapes[name]
        weight = weights.get(name, (count, *shape), (range(number, number + 1),))[0]
        return weight.T if is_transposed else weight

    for number in ours:
        stored = whole(gate_up, number)
        parts = {
            f"{gate_up}[{number}, {rows.start}:]": load.part(gate_up, stored, rows, range(hidden))
            for rows in _gate_up_rows(spec, columns)
        }
        narrowed = load.part(down, whole(down, number), range(hidden), columns)
        yield load.joined(interleaved, parts), narrowed


def _gate_up_rows(spec: ExpertsSpec, columns: range) -> list[range]:
    """The rows of a stored gate/up which, interleaved, are this rank's."""
    start, stop, width = columns.start, columns.stop, spec.width
    if spec.names.interleaved:
        return [range(2 * start, 2 * stop)]
    return [columns, range(width + start, width + stop)] if spec.gated else [columns]


def _biases(spec: ExpertsSpec, load: Loader, ours: range, columns: range) -> tuple[Tensor, Tensor]:
    get, at, count = load.weights.get, spec.module, spec.num_experts
    name, shape = f"{at}.{spec.names.all_gate_up}_bias", (count, (1 + spec.gated) * spec.width)
    parts = [get(name, shape, (ours, rows)).flatten() for rows in _gate_up_rows(spec, columns)]
    down = get(f"{at}.{spec.names.all_down}_bias", (count, spec.hidden_size), (ours,))
    return interleaved(*parts), down.flatten()
