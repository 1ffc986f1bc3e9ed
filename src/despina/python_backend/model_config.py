"""What `auto_complete_config` is given. It may add to config.pbtxt, but not contradict it."""

import json
from typing import Any


class ModelConfig:
    def __init__(self, model_config: str) -> None:
        self._fields: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._fields)

    def as_dict(self) -> dict[str, Any]:
        return self._fields

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (given := self._fields["max_batch_size"]) > max_batch_size:
            raise ValueError(f"config.pbtxt has max_batch_size {given}, above {max_batch_size}.")
        self._fields["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._fields:
            raise ValueError("config.pbtxt has sequence_batching, which excludes dynamic batching.")
        self._fields.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy: dict[str, bool]) -> None:
        if unknown := transaction_policy.keys() - {"decoupled"}:
            raise ValueError(f"A transaction policy takes only 'decoupled', not {min(unknown)!r}.")
        wanted = {"decoupled": bool(transaction_policy.get("decoupled"))}
        if self._fields.setdefault("model_transaction_policy", wanted) != wanted:
            raise ValueError("config.pbtxt has another model_transaction_policy.")

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input, optional={"optional"})

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output, optional=set())

    def _add(self, kind: str, tensor: dict[str, Any], optional: set[str]) -> None:
        required = {"name", "data_type", "dims"}
        if not required <= tensor.keys() <= required | optional:
            raise ValueError(
                f"An {kind} takes {sorted(required | optional)}, not {sorted(tensor)}."
            )
        tensor = tensor | {"dims": list(map(int, tensor["dims"]))}
        for given in self._fields[kind]:
            if given["name"] == tensor["name"]:
                for key, value in tensor.items():
                    if given.get(key) not in (value, [], "TYPE_INVALID", False):
                        raise ValueError(f"config.pbtxt has another {key} for {tensor['name']}.")
                given.update(tensor)
                return
        self._fields[kind].append(tensor)
