"""despina: a fast LLM inference server.

The names in `__all__` are the public interface. The modules beneath may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from despina.errors import DespinaError, InvalidRequest, StartupError, Unavailable
from despina.version import __version__

if TYPE_CHECKING:
    from despina.llm import LLM, Completion
    from despina.protocol.generation import Logprob
    from despina.text.chat.conversation import ToolCall

__all__ = [
    "LLM",
    "Completion",
    "DespinaError",
    "InvalidRequest",
    "Logprob",
    "StartupError",
    "ToolCall",
    "Unavailable",
    "__version__",
]

# Every process of a server imports this package, so these load only when they are asked for.
_LAZY = {
    "LLM": "despina.llm",
    "Completion": "despina.llm",
    "Logprob": "despina.protocol.generation",
}
_LAZY["ToolCall"] = "despina.text.chat.conversation"


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # Or type checkers would accept any name.

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'despina' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)
