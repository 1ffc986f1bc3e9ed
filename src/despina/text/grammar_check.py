"""A process that compiles one grammar, from standard input to standard output.

llguidance can overflow its stack, or run for very long, on a grammar of a few kilobytes. Here that
ends only this process, whose stack is much smaller than an engine's.
"""

import json
import resource
import signal
import sys
import threading
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

LIMIT_S = 10
_STACK_BYTES = 2**21
_MEMORY_BYTES = 2**32


def _compiled(parts: dict[str, tuple[Any, str]]) -> dict[str, str]:
    """By name, each part's kind and text. The first may refer to the others, as @name."""
    grammars = []
    for name, (kind, text) in parts.items():
        made = grammar_from(kind, text)
        is_lark = kind not in ("json_schema", "regex")
        own = {"lark_grammar": made} if is_lark else json.loads(made)["grammars"][0]
        grammars.append(own | {"name": name})
    grammar, limits = json.dumps({"grammars": grammars}), LLParserLimits(verbose_errors=False)
    if error := LLMatcher.validate_grammar(grammar, limits=limits):
        return {"error": error}
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits).compute_bitmask()
    return {"grammar": grammar}


def _answer() -> None:
    try:
        answer = _compiled(json.load(sys.stdin))
    except (ValueError, RecursionError) as error:
        answer = {"error": str(error)}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    signal.alarm(LIMIT_S)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer).start()
