"""The `onnxruntime` backend."""

from typing import Any

import numpy as np
import onnxruntime as ort

from despina.protocol.tensors import Array
from despina.python_backend.model_config import ModelConfig
from despina.python_backend.requests import logger
from despina.python_backend.runtimes.batched import (
    BatchedModel,
    Config,
    model_file,
    parameter,
    sequence_tensors,
    tensor_names,
)

_DEFAULT_MAX_BATCH_SIZE = 4  # As in Triton.
_FLOATS = {"float16": "FP16", "float": "FP32", "double": "FP64"}
_LEVELS = ort.GraphOptimizationLevel
# By `optimization { graph { level } }`.
_OPTIMISATION = {
    -1: _LEVELS.ORT_ENABLE_BASIC,
    1: _LEVELS.ORT_ENABLE_EXTENDED,
    2: _LEVELS.ORT_DISABLE_ALL,
}
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class TritonPythonModel(BatchedModel):
    @staticmethod
    def auto_complete_config(given: ModelConfig) -> ModelConfig:
        """As in Triton, a config that has both inputs and outputs stays as it is."""
        config = given.as_dict()
        if config["input"] and config["output"]:
            return given
        options = ort.SessionOptions()
        options.graph_optimization_level = _LEVELS.ORT_DISABLE_ALL
        nodes = _nodes(_session(config, options, [_CPU]))
        if not config["max_batch_size"] and _may_batch(config, nodes):
            given.set_max_batch_size(_DEFAULT_MAX_BATCH_SIZE)
        if config["max_batch_size"] > 1 and "sequence_batching" not in config:
            given.set_dynamic_batching()
        for kind, hidden in zip(nodes, sequence_tensors(config), strict=True):
            config[kind] = config[kind] or [
                _declaration(node, config["max_batch_size"] > 0)
                for name, node in nodes[kind].items()
                if name not in hidden
            ]
        return given

    def load(self, config: Config, kind: str, device_id: int) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = int(parameter(config, "intra_op_thread_count", "0"))
        options.inter_op_num_threads = int(parameter(config, "inter_op_thread_count", "0"))
        if parameter(config, "execution_mode", "0") == "1":
            options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
        level = config.get("optimization", {}).get("graph", {}).get("level", 0)
        options.graph_optimization_level = _OPTIMISATION.get(level, _LEVELS.ORT_ENABLE_ALL)
        # Between runs, threads that spin would take the cores from the server and other models.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        on_gpu = kind == "GPU" and _CUDA in ort.get_available_providers()
        if on_gpu:
            ort.preload_dlls()  # The CUDA libraries that came with torch are on no search path.
        providers = [(_CUDA, {"device_id": device_id}), _CPU] if on_gpu else [_CPU]
        self._session = _session(config, options, providers)
        if kind == "GPU" and _CUDA not in self._session.get_providers():
            logger.warning("THE MODEL RUNS ON THE CPU. For the GPU, install onnxruntime-gpu.")
        _check(config, self._session)

    def run(self, inputs: dict[str, Array], outputs: list[str]) -> list[Array]:
        feed = {name: _decoded(x) if x.dtype.kind == "O" else x for name, x in inputs.items()}
        return list(self._session.run(outputs, feed))


def _session(config: Config, options: Any, providers: Any) -> Any:
    """A model with its weights in other files is a folder, with a model.onnx in it."""
    file = model_file(config)
    return ort.InferenceSession(file / "model.onnx" if file.is_dir() else file, options, providers)


def _nodes(session: Any) -> dict[str, dict[str, Any]]:
    return {
        "input": {each.name: each for each in session.get_inputs()},
        "output": {each.name: each for each in session.get_outputs()},
    }


def _dims(node: Any) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in node.shape]


def _data_type(node: Any) -> str:
    element = node.type.removeprefix("tensor(").removesuffix(")")
    if not node.type.startswith("tensor(") or ("float" in element and element not in _FLOATS):
        raise ValueError(
            f"{node.name} is a {node.type}, which cannot be served. Export it as a tensor of "
            "strings, integers, or floats of FP16, FP32 or FP64."
        )
    return f"TYPE_{_FLOATS.get(element, element.upper())}"


def _may_batch(config: Config, nodes: dict[str, dict[str, Any]]) -> bool:
    """Every first dimension is free, and the config has not declared it as one of its own."""
    return all(
        _dims(node)[:1] == [-1] for kind in nodes for node in nodes[kind].values()
    ) and not any(
        len(_inner_dims(each)) == len(nodes[kind][each["name"]].shape)
        for kind in nodes
        for each in config[kind]
        if each["name"] in nodes[kind]
    )


def _inner_dims(declared: Config) -> list[int]:
    return list(declared["reshape"]["shape"] if "reshape" in declared else declared["dims"])


def _declaration(node: Any, has_rows: bool) -> Config:
    dims = _dims(node)[has_rows:]
    declared = {"name": node.name, "data_type": _data_type(node), "dims": dims or [1]}
    return declared if dims else declared | {"reshape": {"shape": []}}


def _check(config: Config, session: Any) -> None:
    nodes, (inputs, outputs) = _nodes(session), tensor_names(config)
    if missing := nodes["input"].keys() - inputs:
        raise ValueError(f"The model needs the input {min(missing)}. Add it to config.pbtxt.")
    nodes["input"] |= {each.name: each for each in session.get_overridable_initializers()}
    for kind, names in ("input", inputs), ("output", outputs):
        if unknown := set(names) - nodes[kind].keys():
            raise ValueError(
                f"The model has no {kind} {min(unknown)}. Use one of {', '.join(nodes[kind])}."
            )
        for each in config[kind]:
            node = nodes[kind][each["name"]]
            dims = [-1] * (config["max_batch_size"] > 0) + _inner_dims(each)
            # A shape that the file does not know is empty.
            fits = not node.shape or (
                len(dims) == len(node.shape)
                and all(own in (size, -1) for own, size in zip(_dims(node), dims, strict=True))
            )
            if not fits or each["data_type"] != _data_type(node):
                raise ValueError(
                    f"The {kind} {node.name} is {_data_type(node)} {_dims(node)} in the model, but "
                    f"{each['data_type']} {dims} in config.pbtxt, counting any batch dimension. "
                    "Make them agree."
                )


def _decoded(strings: Array) -> Array:
    return np.array([each.decode() for each in strings.flat], object).reshape(strings.shape)
