"""All that can be found wrong with a repository without running any of it."""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter

from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.repository.ensemble.plan import plan
from despina.repository.files.sources import Source
from despina.repository.files.validation import validate


def step_names(source: Source) -> list[str]:
    return [step.model_name for step in source.config.ensemble_scheduling.step]


def check_sources(sources: Mapping[str, Source], all_names: Collection[str]) -> None:
    """Adds to their diagnostics. `sources` include the steps of the ensembles among them."""
    configs: dict[str, ModelConfig | None] = dict.fromkeys(all_names)
    for source in sources.values():
        validate(source)
    needs = {name: [*sources.keys() & step_names(source)] for name, source in sources.items()}
    while True:
        try:
            ordered = list(TopologicalSorter(needs).static_order())
            break
        except CycleError as error:
            name = (cycle := error.args[1])[0]
            problem = f"Ensembles contain each other: {' -> '.join(cycle)}. Break the cycle."
            sources[name].fault(problem, "ensemble_scheduling", cycle[-2])
            needs[name] = []
    for source in map(sources.__getitem__, ordered):
        config = source.config
        if not source.readable:
            continue
        if source.kind == "ensemble":
            streams = any(step.streams for step in plan(source, configs))
            config.model_transaction_policy.decoupled = streams
        if config.input and config.output:  # Or else the model's code may yet declare them.
            configs[source.name] = config
