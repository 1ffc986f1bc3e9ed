"""The tensors that sequence batching adds to a request: control inputs and implicit state."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelSequenceBatching

from despina.errors import DespinaError, InvalidRequest
from despina.protocol.tensors import DTYPES, Array, from_values
from despina.repository.config import WIRE_TYPES
from despina.repository.files.tensor_data import stored_tensor, zeros
from despina.repository.model import InferResponse

CorrelationId = int | str

_Control = ModelSequenceBatching.Control
_FLAG_TYPES = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}
_ID_TYPES = "UINT64", "INT64", "UINT32", "INT32", "BYTES"


class SequenceTensors:
    """Raises `InvalidRequest` for a config that is at fault."""

    def __init__(self, config: ModelConfig, folder: Path) -> None:
        batching, self._name = config.sequence_batching, config.name
        self._batch = [1] * (config.max_batch_size > 0)
        self._decoupled = config.model_transaction_policy.decoupled  # Any response may hold state.
        self._outputs = [each.name for each in config.output]
        self._flags: dict[str, tuple[int, list[Array]]] = {}  # Its kind; its false and its true.
        self._ids: dict[str, str] = {}  # By input, its datatype.
        for given in batching.control_input:
            if not given.name or len(given.control) != 1:
                raise InvalidRequest("Each control_input needs a name and exactly one control.")
            self._add_control(given.name, given.control[0])
        self._state_inputs = {each.output_name: each.input_name for each in batching.state}
        self.initial_state = {x.input_name: self._initial(x, folder) for x in batching.state}

    def check_id(self, id: CorrelationId) -> None:
        for name, datatype in self._ids.items():
            if isinstance(id, str) != (datatype == "BYTES") or (
                isinstance(id, int) and id > np.iinfo(DTYPES[datatype]).max
            ):
                raise InvalidRequest(
                    f"must fit {name}, which model '{self._name}' declares as {datatype}.",
                    param="sequence_id",
                )

    def controls(self, id: CorrelationId, *, starts: bool, ends: bool) -> dict[str, Array]:
        ids = {name: self._scalar(name, datatype, id) for name, datatype in self._ids.items()}
        return ids | self._flag_inputs(starts=starts, ends=ends, ready=True)

    def padding(self, like: dict[str, Array]) -> dict[str, Array]:
        blank = {name: zeros(each.dtype, each.shape) for name, each in like.items()}
        return blank | self._flag_inputs(starts=False, ends=False, ready=False)

    def with_state_outputs(self, requested: Sequence[str]) -> list[str]:
        return [*(requested or self._outputs), *self._state_inputs]

    def split_state(self, response: InferResponse) -> tuple[InferResponse, dict[str, Array]]:
        """The response for the client, and the next state. An error leaves the state as it was."""
        if not (self._state_inputs and (outputs := response.outputs)):
            return response, {}
        if not self._decoupled and (missing := self._state_inputs.keys() - outputs.keys()):
            error = DespinaError(f"Model '{self._name}' did not return its state {min(missing)}.")
            return InferResponse({}, response.final, error=error), {}
        response.outputs = {name: x for name, x in outputs.items() if name in self._outputs}
        return response, {
            name: outputs[x] for x, name in self._state_inputs.items() if x in outputs
        }

    def _flag_inputs(self, *, starts: bool, ends: bool, ready: bool) -> dict[str, Array]:
        is_set = {
            _Control.CONTROL_SEQUENCE_START: starts,
            _Control.CONTROL_SEQUENCE_END: ends,
            _Control.CONTROL_SEQUENCE_READY: ready,
        }
        return {name: values[is_set[kind]] for name, (kind, values) in self._flags.items()}

    def _add_control(self, name: str, control: Any) -> None:
        if control.kind == _Control.CONTROL_SEQUENCE_CORRID:
            self._ids[name] = WIRE_TYPES.get(control.data_type, "")
            if self._ids[name] not in _ID_TYPES:
                raise InvalidRequest(
                    f"The control {name} needs a data_type: TYPE_STRING, or an integer of 32 or 64 "
                    "bits."
                )
            return
        given = {kind: x for key, kind in _FLAG_TYPES.items() if (x := getattr(control, key))}
        if [len(values) for values in given.values()] != [2]:
            raise InvalidRequest(
                f"The control {name} needs two values in one of {', '.join(_FLAG_TYPES)}."
            )
        datatype, values = given.popitem()
        self._flags[name] = control.kind, [self._scalar(name, datatype, x) for x in values]

    def _scalar(self, name: str, datatype: str, value: object) -> Array:
        return from_values(name, datatype, [*self._batch, 1], [value])

    def _initial(self, state: Any, folder: Path) -> Array:
        name = state.input_name
        if not (name and state.output_name and state.data_type in WIRE_TYPES):
            raise InvalidRequest("Each state needs an input_name, an output_name and a data_type.")
        dims, file = [abs(size) for size in state.dims], None  # A free size starts as 1.
        for given in state.initial_state[:1]:
            fits = len(given.dims) == len(dims) and all(
                declared in (size, -1)
                for size, declared in zip(given.dims, state.dims, strict=True)
            )
            if not fits or given.data_type != state.data_type or len(state.initial_state) > 1:
                raise InvalidRequest(
                    f"The state {name} takes one initial_state, with its own data_type and dims."
                )
            dims = list(given.dims)
            file = folder / "initial_state" / given.data_file if given.data_file else None
        return stored_tensor(name, state.data_type, [*self._batch, *dims], file)
