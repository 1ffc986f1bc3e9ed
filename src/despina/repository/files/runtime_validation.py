"""What can be wrong with a model that runs in Python processes, its own code or built in."""

import ast
import importlib.util
import math

from tritonclient.grpc.model_config_pb2 import (
    ModelConfig,
    ModelInstanceGroup,
)

from despina.errors import InvalidRequest
from despina.repository.config import parameters_of
from despina.repository.files.backends import RUNTIMES
from despina.repository.files.sources import Source, model_file
from despina.repository.python.environments import environment_path
from despina.repository.python.stateful import SequenceTensors
from despina.system.cuda_driver import count_gpus
from despina.system.diagnostics import Diagnostic
from despina.system.spelling import did_you_mean

MAX_INSTANCES = 1024
_DEFAULT_EXECUTE_TIMEOUT_S = 600.0


def check_runtime(source: Source) -> None:
    """Adds to its diagnostics."""
    _check_instances(source)
    _check_schedulers(source)
    (_check_python if source.kind == "python" else _check_built_in)(source)


def execute_timeout_s(config: ModelConfig) -> float:
    """NaN if it is not valid."""
    try:
        seconds = float(parameters_of(config).get("execute_timeout_s", _DEFAULT_EXECUTE_TIMEOUT_S))
    except ValueError:
        return math.nan
    return seconds if 0 <= seconds < 1e9 else math.nan


def _check_schedulers(source: Source) -> None:
    sequences = source.config.sequence_batching
    if sequences.iterative_sequence:
        source.ignore(
            "iterative_sequence is ignored: each request runs once, outside any sequence, and "
            "fails if the model reschedules it. Make the model decoupled, and loop in it.",
            "iterative_sequence",
        )
        source.config.ClearField("sequence_batching")  # Its clients send no correlation ids.
        return
    if sequences.oldest.max_candidate_sequences < 0:
        source.fault("max_candidate_sequences must be 0 or more.", "max_candidate_sequences")
    if not 0 <= sequences.direct.minimum_slot_utilization <= 1:
        source.fault("minimum_slot_utilization must be from 0 to 1.", "minimum_slot_utilization")
    if sequences.oldest.preserve_ordering:
        source.ignore(
            "preserve_ordering is ignored here: only each sequence's responses keep their order.",
            "preserve_ordering",
        )
    try:
        SequenceTensors(source.config, source.folder)
    except InvalidRequest as error:
        source.fault(str(error), "sequence_batching")


def _check_instances(source: Source) -> None:
    config = source.config
    for group in config.instance_group:
        if not 1 <= group.count <= MAX_INSTANCES:
            source.fault(f"count must be from 1 to {MAX_INSTANCES}.", "instance_group", "count")
        if group.kind == ModelInstanceGroup.KIND_GPU and max(group.gpus, default=0) >= count_gpus():
            source.fault(
                f"It asks for GPU {max(group.gpus, default=0)}, but this machine has "
                f"{count_gpus()} GPUs. Change gpus, or use KIND_CPU.",
                *("instance_group", "KIND_GPU"),
            )
    if math.isnan(execute_timeout_s(config)):
        source.fault("execute_timeout_s must be seconds, or 0 for no limit.", "execute_timeout_s")


def _check_built_in(source: Source) -> None:
    config = source.config
    if source.kind == "onnxruntime" and not importlib.util.find_spec("onnxruntime"):
        source.fault(
            "ONNX models need onnxruntime. Run pip install 'despina[onnx]', or for a GPU, pip "
            "install onnxruntime-gpu.",
            "onnxruntime",
        )
    if source.kind == "pytorch" and not (config.input and config.output):
        source.fault("TorchScript does not record its tensors. Declare each input and output.")
    lacking = {
        "batch_input": config.batch_input,
        "batch_output": config.batch_output,
        "allow_ragged_batch": any(each.allow_ragged_batch for each in config.input),
        "is_shape_tensor": any(each.is_shape_tensor for each in (*config.input, *config.output)),
        "decoupled": config.model_transaction_policy.decoupled,
        "runtime": config.runtime.endswith(".py"),
    }
    for name in (name for name, is_given in lacking.items() if is_given):
        source.fault(f"{name} is not supported with {source.kind}. Use a Python model.", name)
    read = [*RUNTIMES[source.kind].parameters.split(), "execute_timeout_s"]
    for name in sorted(parameters_of(config).keys() - read):
        source.ignore(f"The parameter {name} is ignored.{did_you_mean(name, read)}", name)
    for version in source.versions:
        if not (file := model_file(source, version)).exists():
            problem = "It is missing. Put the model there, or set default_model_filename."
            source.diagnostics.append(Diagnostic(file, None, problem))


def _check_python(source: Source) -> None:
    if (path := environment_path(source)) and not path.exists():
        source.ignore(
            f"EXECUTION_ENV_PATH is ignored, since {path} does not exist. The model runs with the "
            "packages beside despina.",
            "EXECUTION_ENV_PATH",
        )
    for version in source.versions:
        file = model_file(source, version)
        try:
            ast.parse(file.read_bytes())
        except OSError as error:
            source.diagnostics.append(
                Diagnostic(file, None, f"{error.strerror}. Put the model's code there.")
            )
        except (SyntaxError, ValueError) as error:
            line, problem = getattr(error, "lineno", None), getattr(error, "msg", error)
            source.diagnostics.append(Diagnostic(file, line, f"{problem}. Correct this line."))
