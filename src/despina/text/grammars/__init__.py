"""From the ways to ask for structured output to one grammar, which is known to compile."""

from despina.text.grammars.compiling import compiled
from despina.text.grammars.constraints import (
    Constraint,
    Kind,
    any_json_object,
    constraint,
    requested,
)

__all__ = ["Constraint", "Kind", "any_json_object", "compiled", "constraint", "requested"]
