"""Which part of a model each rank of an engine holds."""

from despina.errors import StartupError
from despina.models.specs import ModelSpec
from despina.models.specs.experts import ExpertsSpec, mixtures_of
from despina.protocol.settings import EngineSettings

_MOST_RANKS = 128  # That an error suggests.
_UNITS = 128, 64, 8, 1  # A width is cut at multiples of the first that fits.


def check_divisible(spec: ModelSpec, settings: EngineSettings) -> None:
    if spec.not_native and settings.num_ranks > 1:
        kind = "tensor" if settings.tp_size > 1 else "pipeline"
        raise StartupError(
            f"{spec.not_native}, and so no {kind} parallelism for this model. Use a "
            f"{kind}-parallel size of 1, with replicas."
        )
    if (spec.encoder or spec.speech) and settings.num_ranks > 1:
        raise StartupError("An encoder runs on one rank. Use replicas for several GPUs.")
    if settings.pp_size > 1:
        _check_stages(spec, settings.pp_size)
    if fault := _indivisible(spec, size := settings.tp_size):
        sizes = [str(each) for each in range(1, _MOST_RANKS + 1) if not _indivisible(spec, each)]
        raise StartupError(
            f"A tensor-parallel size of {size} does not divide this model's {fault}. Use one of "
            f"{', '.join(sizes)}."
        )


def _check_stages(spec: ModelSpec, stages: int) -> None:
    for mixer, _, per_layer_input in spec.layers:
        if per_layer_input or getattr(mixer, "kv_layer", None) is not None:
            raise StartupError(
                "This model's layers read the embeddings or each other's KV, so they cannot be "
                "divided among stages. Use a pipeline-parallel size of 1."
            )
    if spec.vision and len(spec.vision.deepstack_visual_indexes) > len(
        split_layers(spec, 0, stages)
    ):
        raise StartupError(
            "The first stage must have all the layers that read images. Lower the "
            "pipeline-parallel size."
        )
    for stage in range(stages):
        if not any(
            spec.layers[x].mixer.cached_values(1) for x in split_layers(spec, stage, stages)
        ):
            raise StartupError(
                f"With a pipeline-parallel size of {stages}, stage {stage} would have none of this "
                "model's layers with attention. Lower it."
            )


def _indivisible(spec: ModelSpec, size: int) -> ValueError | None:
    try:
        for block in spec.blocks:
            block.check_divisible(size)
    except ValueError as fault:
        return fault
    return None


def split_layers(spec: ModelSpec, stage: int, stages: int) -> range:
    """The last stage has the head too, so it never has more layers than another."""
    return range(*(-(-len(spec.layers) * edge // stages) for edge in (stage, stage + 1)))


def split_heads(num_heads: int, rank: int, size: int) -> range:
    """With more ranks than heads, several hold the same one."""
    first = rank * num_heads // size
    return range(first, first + max(num_heads // size, 1))


def split_width(width: int, rank: int, size: int) -> range:
    unit = next((each for each in _UNITS if width % each == 0 and width >= each * size), 1)
    return range(*(width // unit * edge // size * unit for edge in (rank, rank + 1)))


def expert_groups(spec: ModelSpec, settings: EngineSettings) -> int:
    """Among how many sets of ranks the experts are divided. A set divides their width."""
    ranks = settings.tp_size
    groups = settings.moe_expert_parallel_size or (ranks if settings.enable_expert_parallel else 1)
    counts = [each.num_experts for each in mixtures_of(spec)]
    if counts and (ranks % groups or groups > min(counts)):
        raise StartupError(
            f"An expert-parallel size of {groups} must divide the tensor-parallel size of {ranks}, "
            f"and be at most this model's {min(counts)} experts. Change one of the two."
        )
    return groups


def split_experts(spec: ExpertsSpec, rank: int, size: int, groups: int) -> tuple[range, range]:
    """A rank's experts, and its share of their width."""
    group, within = divmod(rank, size // groups)
    experts = range(*(spec.num_experts * edge // groups for edge in (group, group + 1)))
    return experts, split_width(spec.width, within, size // groups)


def split_vocabulary(vocab_size: int, rank: int, size: int) -> range:
    """Only the last rank's share may be shorter than the others."""
    words = -(-vocab_size // size)
    return range(vocab_size)[rank * words : (rank + 1) * words]
