"""The plain values of `triton_python_backend_utils`: errors, tensors and responses."""

import json
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from despina.protocol.tensors import DATATYPES, DTYPES, Array
from despina.python_backend.transfer import Transfer
from despina.python_backend.wire import DeviceHandle, Parameters, Response, WireTensor

# In the order of their numbers in Triton's C API.
ERROR_CODES = (
    "UNKNOWN INTERNAL NOT_FOUND INVALID_ARG UNAVAILABLE UNSUPPORTED ALREADY_EXISTS CANCELLED"
)
DATATYPE_NUMBERS = {
    datatype: number
    for number, datatype in enumerate(
        [*(each for each in DTYPES if each not in ("BYTES", "BF16")), "BYTES", "BF16"], 1
    )
}
_CODES = ERROR_CODES.split()


class TritonModelException(Exception):
    pass


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED = range(6)
    ALREADY_EXISTS, CANCELLED = 6, 7

    def __init__(self, message: str, code: int = 1) -> None:
        if code not in range(len(_CODES)):
            raise TritonModelException(f"{code!r} is not an error code. Use TritonError.INTERNAL.")
        self._message, self._code = str(message), code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, {_CODES[self._code]})"


class _Capsule:
    """NumPy reads DLPack only from an object that offers it."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


class Tensor:
    _data: Any  # A NumPy array, or a PyTorch tensor on a GPU.

    def __init__(self, name: str, numpy_array: Array) -> None:
        if not isinstance(numpy_array, (np.ndarray, np.generic)):
            kind = type(numpy_array).__name__
            raise TritonModelException(f"Tensor '{name}' takes a NumPy array, not {kind}.")
        array = np.asarray(numpy_array)
        if array.dtype.kind in "OSU":
            array = np.array(as_bytes(array.ravel().tolist()), object).reshape(array.shape)
        elif array.dtype not in DATATYPES:
            if array.dtype.newbyteorder() not in DATATYPES:
                raise TritonModelException(f"Tensor '{name}' is {array.dtype}, which Triton lacks.")
            array = array.astype(array.dtype.newbyteorder())
        self._name, self._data = _checked_name(name), array

    @classmethod
    def _of(cls, name: str, data: Any) -> Self:
        tensor = cls.__new__(cls)
        tensor._name, tensor._data = name, data
        return tensor

    @classmethod
    def from_dlpack(cls, name: str, source: Any) -> Self:
        capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
        data: Any
        try:
            data = np.from_dlpack(_Capsule(capsule))
        except (BufferError, RuntimeError, ValueError):
            from despina.python_backend import device

            try:
                data = device.from_dlpack(capsule)
            except (RuntimeError, TypeError, AttributeError) as error:
                raise TritonModelException(
                    f"Tensor '{name}' is no DLPack tensor: {error}"
                ) from None
            data = data if data.is_cuda else device.to_host(data)
        tensor = cls._of(_checked_name(name), data)
        if not (data.flags.c_contiguous if tensor.is_cpu() else data.is_contiguous()):
            raise TritonModelException(
                f"DLPack tensor '{name}' is not contiguous. Make it so first."
            )
        return tensor

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._data.shape)

    def is_cpu(self) -> bool:
        return isinstance(self._data, np.ndarray)

    def triton_dtype(self) -> int:
        if self.is_cpu():
            return DATATYPE_NUMBERS[DATATYPES[self._data.dtype]]
        from despina.python_backend import device

        return DATATYPE_NUMBERS[device.datatype_of(self._data)]

    def as_numpy(self) -> Array:
        if not self.is_cpu() or self._data.dtype.kind == "V":
            where = "is BF16" if self.is_cpu() else "is on a GPU"
            raise TritonModelException(f"Tensor '{self._name}' {where}. Read it with to_dlpack().")
        if not self._data.flags.writeable:
            self._data = self._data.copy()
        array: Array = self._data
        return array

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, stream: Any = None, **_: Any) -> Any:
        if not self.is_cpu():
            return self._data.__dlpack__(stream=stream)
        if self._data.dtype.kind == "O":
            raise TritonModelException(f"Tensor '{self._name}' holds strings, which DLPack cannot.")
        if self._data.dtype.kind == "V":
            from despina.python_backend import device

            return device.bfloat16_view(self._data).__dlpack__()
        return np.require(self.as_numpy(), requirements="C").__dlpack__()

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0) if self.is_cpu() else self._data.__dlpack_device__()


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        if error is not None and not isinstance(error, TritonError):
            raise TritonModelException(f"error must be a TritonError, not {type(error).__name__}.")
        self._tensors, self._error = checked_tensors(output_tensors), error
        self._parameters = checked_parameters(parameters)

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters)


def pack_response(
    transfer: Transfer, number: int, response: InferenceResponse, wanted: set[str], final: bool
) -> Response:
    if error := response._error:
        message = error.message().encode(errors="replace").decode()
        return Response(number, None, final, error=(_CODES[error.code()], message))
    outputs = [pack(transfer, each) for each in response._tensors if each._name in wanted]
    return Response(number, outputs, final, response._parameters or None)


def unpack_response(transfer: Transfer, message: Response) -> InferenceResponse:
    error = message.error and TritonError(message.error[1], _CODES.index(message.error[0]))
    tensors = [unpack(transfer, each) for each in message.outputs or ()]
    return InferenceResponse(tensors, error or None, message.parameters)


def pack(transfer: Transfer, tensor: Tensor) -> WireTensor:
    if tensor.is_cpu():
        return transfer.pack(tensor._name, tensor._data)
    from despina.python_backend import device

    exported = device.export_ipc(tensor._name, tensor._data)
    return exported or transfer.pack(tensor._name, device.to_host(tensor._data))


def unpack(transfer: Transfer, tensor: WireTensor) -> Tensor:
    if not isinstance(tensor.data, DeviceHandle):
        return Tensor._of(tensor.name, transfer.unpack(tensor))
    from despina.python_backend import device

    return Tensor._of(tensor.name, device.import_ipc(tensor, tensor.data))


def as_bytes(items: Iterable[object]) -> list[bytes]:
    return [item if isinstance(item, bytes) else str(item).encode() for item in items]


def checked_tensors(tensors: Iterable[Tensor]) -> list[Tensor]:
    listed = list(tensors)
    for index, tensor in enumerate(listed):
        if not isinstance(tensor, Tensor):
            raise TritonModelException(f"Tensor {index} is {type(tensor).__name__}, not a Tensor.")
    return listed


def checked_parameters(parameters: Parameters | None) -> Parameters:
    if not parameters:
        return {}
    for key, value in parameters.items():
        fits = type(value) in (bool, float, str) or (type(value) is int and abs(value) < 2**63)
        if not (isinstance(key, str) and fits):
            raise TritonModelException(
                f"Parameter {key!r} must have a string for its name, and a string, a 64-bit number "
                "or a bool for its value."
            )
    return dict(parameters)


def _checked_name(name: str) -> str:
    if not name or not isinstance(name, str):
        raise TritonModelException("A tensor's name must be a string that is not empty.")
    return name
