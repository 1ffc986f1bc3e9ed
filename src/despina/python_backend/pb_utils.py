"""The module that models import as `triton_python_backend_utils`."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from despina.protocol.tensors import DTYPES, Array, split_strings, to_bytes
from despina.python_backend import requests
from despina.python_backend.link import Link
from despina.python_backend.metrics import MetricFamily as MetricFamily
from despina.python_backend.model_config import ModelConfig as ModelConfig
from despina.python_backend.requests import InferenceRequest as InferenceRequest
from despina.python_backend.requests import PreferredMemory as PreferredMemory
from despina.python_backend.values import DATATYPE_NUMBERS, as_bytes
from despina.python_backend.values import InferenceResponse as InferenceResponse
from despina.python_backend.values import Tensor as Tensor
from despina.python_backend.values import TritonError as TritonError
from despina.python_backend.values import TritonModelException as TritonModelException

TRITONSERVER_RESPONSE_COMPLETE_FINAL = requests.FINAL
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = requests.SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = requests.SEQUENCE_END
TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 1, 2
TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = requests.MEMORY_CPU, requests.MEMORY_GPU

_NUMPY_TYPES = {name: dtype.type for name, dtype in DTYPES.items() if name != "BF16"}
_NUMPY_TYPES["BOOL"] = bool
TRITON_STRING_TO_NUMPY = {
    f"TYPE_{name.replace('BYTES', 'STRING')}": kind for name, kind in _NUMPY_TYPES.items()
}


class Logger:
    INFO, WARNING, ERROR, VERBOSE = logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG

    @staticmethod
    def log(message: str, level: int = logging.INFO) -> None:
        requests.logger.log(level, "%s", message)

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, Logger.WARNING)

    log_warning = log_warn

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, Logger.VERBOSE)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _tensor_named(inference_request.inputs(), name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _tensor_named(inference_response.output_tensors(), name)


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return next((each for each in model_config.get("input", ()) if each["name"] == name), None)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return next((each for each in model_config.get("output", ()) if each["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return next(
        (k for name, k in _NUMPY_TYPES.items() if DATATYPE_NUMBERS[name] == data_type), None
    )


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(object) if np.dtype(data_type).kind == "S" else np.dtype(data_type)
    return next((DATATYPE_NUMBERS[name] for name in _NUMPY_TYPES if DTYPES[name] == dtype), None)


def serialize_byte_tensor(input_tensor: Array) -> bytes:
    return to_bytes(np.array(as_bytes(input_tensor.ravel().tolist()), object))


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    return np.array(split_strings("The tensor", None, bytes(encoded_tensor)), object)


def get_model_dir() -> str:
    return Link.current.model_dir


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return bool(Link.current.query("is_ready", str(model_name), str(model_version)))


def load_model(model_name: str, config: str = "", files: dict[str, bytes] | None = None) -> None:
    if files:
        raise TritonModelException("load_model does not support files. Put them in the repository.")
    _manage("load", str(model_name), str(config))


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    _manage("unload", str(model_name), bool(unload_dependents))


def _manage(action: str, *arguments: object) -> None:
    if not Link.current.serving:
        raise TritonModelException(f"A model cannot {action} others in initialize or finalize.")
    Link.current.query(action, *arguments)


def _tensor_named(tensors: Iterable[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor.name() == name:
            return tensor
    return None
