"""What can be wrong with one model's config and files, found without running anything."""

import math

from tritonclient.grpc.model_config_pb2 import (
    ModelConfig,
    ModelInput,
    ModelOutput,
)

from despina.repository.config import WIRE_TYPES
from despina.repository.files.backends import LLM_BACKENDS, RUNTIMES
from despina.repository.files.runtime_validation import check_runtime
from despina.repository.files.sources import Source
from despina.repository.llm.engine_files import read_llm_options

_IGNORED_FIELDS = {
    "response_cache": "no responses are cached",
    "optimization": "only an ONNX graph's level is applied",
    "batch_input": "it concerns other backends",
    "batch_output": "it concerns other backends",
    "model_repository_agents": "no agents run",
    "metric_tags": "metrics have only the labels model and version",
    "model_metrics": "Triton's histograms are not reported",
}
_FOR_INSTANCES = """sequence_batching model_warmup priority_levels priority_queue_policy
    preserve_ordering"""


def validate(source: Source) -> None:
    """Adds to its diagnostics."""
    if not source.readable:
        return
    config = source.config
    if config.name != source.name:
        source.fault(
            f"name is {config.name!r}, but its folder is {source.name!r}. Rename one.", "name"
        )
    if not source.versions:
        source.fault("version_policy names no version that has a folder.", "version_policy")
    check_tensors(source, config)
    given = {
        field.name for field, _ in (*config.ListFields(), *config.dynamic_batching.ListFields())
    }
    ignored = dict(_IGNORED_FIELDS)
    optimisations = [field.name for field, _ in config.optimization.ListFields()]
    if source.kind == "onnxruntime" and optimisations == ["graph"]:
        del ignored["optimization"]
    if source.kind not in RUNTIMES:
        ignored |= dict.fromkeys(_FOR_INSTANCES.split(), "LLMs and ensembles do not use it")
    for name in sorted(given & ignored.keys()):
        source.ignore(f"{name} is ignored: {ignored[name]}.", name)
    if source.kind in RUNTIMES:
        check_runtime(source)
    elif source.kind == "tensorrt":
        source.fault(
            "A TensorRT plan cannot be run. Put the ONNX file that it was built from in its place, "
            'as model.onnx, and use backend: "onnxruntime" with no platform.',
            "platform" if config.platform else "backend",
        )
    elif source.kind in LLM_BACKENDS:
        read_llm_options(source)
    elif source.kind != "ensemble":
        found = (
            f"The backend {source.kind!r} is not supported" if source.kind else "It has no backend"
        )
        source.fault(
            f'{found}. Use backend: "python", "onnxruntime", "pytorch", "vllm" or "tensorrtllm", '
            'or platform: "ensemble". A Python model can run any other kind.',
            "backend" if config.backend else "platform",
        )


def check_tensors(source: Source, config: ModelConfig) -> None:
    if config.max_batch_size < 0:
        source.fault("max_batch_size must be 0 or more.", "max_batch_size")
    for kind in ("input", "output"):
        seen: dict[str, ModelInput | ModelOutput] = {}
        for tensor in getattr(config, kind):
            if seen.setdefault(tensor.name, tensor) != tensor:
                problem = "is declared twice, in different ways. Remove one."
            else:
                problem = _tensor_problem(tensor)
            if problem:
                source.fault(f"The {kind} {tensor.name!r} {problem}", kind, tensor.name)


def _tensor_problem(tensor: ModelInput | ModelOutput) -> str:
    if not tensor.name:
        return "needs a name."
    if tensor.data_type not in WIRE_TYPES:
        return "needs a data_type, such as TYPE_FP32."
    if not tensor.dims and not tensor.HasField("reshape"):
        return "needs dims, such as [1], or [-1] for any length."
    if min([*tensor.dims, *tensor.reshape.shape], default=0) < -1:
        return "has a size below -1. Use -1 for any size."
    shapes = list(tensor.dims), list(tensor.reshape.shape)
    if (
        tensor.HasField("reshape")
        and len({(math.prod(each), each.count(-1)) for each in shapes}) > 1
    ):
        return f"has dims {shapes[0]}, which cannot be reshaped to {shapes[1]}. Make them agree."
    return ""
