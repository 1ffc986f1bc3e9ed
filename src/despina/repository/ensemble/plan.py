"""An ensemble's wiring: checking it, and putting its steps in order.

A decoupled step starts a *stream*, and what depends on it runs once for each of its responses. The
steps fall into *stages*: those before the first stream, those within it, and so on. A stage sees
all values of the stages before it, which is how a tensor bypasses a stream.
"""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.repository.files.sources import Source
from despina.repository.signature import Signature, TensorSpec
from despina.system.spelling import did_you_mean


@dataclass(eq=False)
class Step:
    model: str
    version: str
    inputs: dict[str, str]  # From the model's name for a tensor to the ensemble's.
    outputs: dict[str, str]
    streams: bool
    near: tuple[str, ...]  # The keys that lead to its line in the config.
    after: list["Step"] = field(default_factory=list)  # Those whose outputs it reads.

    def ancestors(self) -> set["Step"]:
        found, unseen = set[Step](), list(self.after)
        while unseen:
            if (step := unseen.pop()) not in found:
                found.add(step)
                unseen += step.after
        return found


@dataclass
class Stage:
    steps: list[Step]  # Each after those that it reads from.
    stream: Step | None  # It reads from `steps`, and starts the next stage.
    aside: list[Step]  # These run beside it.


def stages_for(steps: list[Step], outputs: Collection[str]) -> list[Stage]:
    """With only the steps that those outputs need."""
    needed = {step for step in steps if not set(outputs).isdisjoint(step.outputs.values())}
    needed = needed.union(*(step.ancestors() for step in needed))
    left, stages = [step for step in steps if step in needed], []
    for stream in [step for step in left if step.streams]:
        first = [step for step in left if step in stream.ancestors()]
        rest = [step for step in left if step is not stream and step not in first]
        left = [step for step in rest if stream in step.ancestors()]
        stages.append(Stage(first, stream, [step for step in rest if step not in left]))
    return [*stages, Stage(left, None, [])]


def plan(source: Source, configs: Mapping[str, ModelConfig | None]) -> list[Step]:
    """The steps in order, given their models' configs. Adds to the source's diagnostics.

    A config of None is one that cannot be known yet.
    """
    ensemble = Signature(source.config)
    steps, producers = [], dict[str, Step | None].fromkeys(ensemble.inputs)
    specs = {
        name: [(ensemble, spec)] for name, spec in (ensemble.inputs | ensemble.outputs).items()
    }
    for count, each in enumerate(source.config.ensemble_scheduling.step, 1):
        config, near = configs.get(each.model_name), ("model_name",) * count
        step = Step(
            each.model_name,
            "" if each.model_version <= 0 else str(each.model_version),
            dict(each.input_map),
            dict(each.output_map),
            streams=config is not None and config.model_transaction_policy.decoupled,
            near=near,
        )
        steps.append(step)
        for name in step.outputs.values():
            if producers.setdefault(name, step) is not step:
                source.fault(f"The tensor {name!r} has two sources. Rename one.", *near, name)
        if step.model not in configs:
            advice = did_you_mean(step.model, configs) or " Add it to the repository."
            source.fault(f"There is no model {step.model!r} for this step.{advice}", *near)
        elif config is not None:
            _check_step(source, step, ensemble, Signature(config), specs)
    for step in steps:
        for name in step.inputs.values():
            if name not in producers:
                problem = f"Nothing gives the tensor {name!r}.{did_you_mean(name, producers)}"
                source.fault(f"{problem} Map an output to it.", *step.near, name)
        step.after = [*dict.fromkeys(filter(None, map(producers.get, step.inputs.values())))]
    for name in ensemble.outputs.keys() - producers.keys():
        source.fault(f"No step gives the output {name!r}. Map one to it.", "output", name)
    if not steps:
        source.fault("An ensemble needs ensemble_scheduling with a step.", "platform")
    return _ordered(source, steps)


def _ordered(source: Source, steps: list[Step]) -> list[Step]:
    try:
        ordered = list(TopologicalSorter({step: step.after for step in steps}).static_order())
    except CycleError as error:
        cycle = " -> ".join(step.model for step in error.args[1])
        source.fault(f"Its steps form a cycle: {cycle}. Break it.", "ensemble_scheduling")
        return []
    outputs = [each.name for each in source.config.output]
    streams = [stage.stream for stage in stages_for(ordered, outputs) if stage.stream]
    for outer, inner in itertools.pairwise(streams):
        if outer not in inner.ancestors():
            source.fault(
                f"It receives inputs originated from different decoupled models, {outer.model!r} "
                f"and {inner.model!r}, whose responses cannot be paired. Join them in a BLS model.",
                *inner.near,
            )
    return ordered


def _check_step(
    source: Source,
    step: Step,
    ensemble: Signature,
    model: Signature,
    specs: dict[str, list[tuple[Signature, TensorSpec]]],  # All that each tensor is said to be.
) -> None:
    near = step.near
    if 0 < model.max_batch_size < ensemble.max_batch_size:
        source.fault(
            f"The max_batch_size of {step.model!r} is {model.max_batch_size}, below the "
            f"ensemble's {ensemble.max_batch_size}. Raise it.",
            *near,
        )
    for name in model.required:
        if name not in step.inputs:
            source.fault(f"{step.model!r} requires the input {name!r}. Add an input_map.", *near)
    for kind, mapped, declared in (
        ("input", step.inputs, model.inputs),
        ("output", step.outputs, model.outputs),
    ):
        for name, ours in mapped.items():
            if name not in declared:
                advice = did_you_mean(name, declared) or " A map's key is the model's own name."
                source.fault(f"{step.model!r} has no {kind} {name!r}.{advice}", *near, name)
                continue
            for other, spec in specs.setdefault(ours, []):
                if not _agree(model, declared[name], other, spec):
                    source.fault(
                        f"The tensor {ours!r} is {declared[name]} in {step.model!r}, but {spec} "
                        f"in {other.model_name!r}. Make them agree.",
                        *(*near, name),
                    )
                    break
            specs[ours].append((model, declared[name]))


def _agree(one: Signature, spec: TensorSpec, other: Signature, other_spec: TensorSpec) -> bool:
    def match(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
        return len(a) == len(b) and all(x == y or -1 in (x, y) for x, y in zip(a, b, strict=True))

    unbatched = (
        spec.shape[bool(one.max_batch_size) :],
        other_spec.shape[bool(other.max_batch_size) :],
    )
    return spec.datatype == other_spec.datatype and (
        match(spec.shape, other_spec.shape) or match(*unbatched)
    )
