"""The options of recurrent layers that no published model uses, and the kernels do not have."""

import math

from despina.models.families.base import Unsupported


def check_convolution(activation: str) -> None:
    if activation not in ("silu", "swish"):
        raise Unsupported(f"the activation {activation!r} in recurrent layers")


def check_time_step(limit: list[float] | None) -> None:
    if limit and limit != [0, math.inf]:
        raise Unsupported("a time_step_limit")
