"""A process that builds and compiles one grammar, from standard input to standard output.

llguidance can overflow its stack, or run for very long, on a grammar of a few kilobytes. Here that
ends only this process, whose stack is much smaller than an engine's.
"""

import json
import resource
import signal
import sys
import threading
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from despina.errors import InvalidRequest
from despina.protocol.attachments import GRAMMAR_LIMITS
from despina.text.grammars.constraints import Constraint
from despina.text.grammars.json_schemas import Shortfalls, enforceable, styled
from despina.text.grammars.messages import CompileRequest, CompileResult
from despina.text.grammars.replies import reply_grammar

LIMIT_S = 10
_STACK_BYTES = 2**21
_MEMORY_BYTES = 2**32


def compile_grammar(request: CompileRequest) -> CompileResult:
    unenforced: set[str] = set()
    grammars = []  # The first is the whole. It refers to the second as @answer.
    try:
        if request.reply:
            lark = reply_grammar(request.reply, bool(request.answer), request.token_ids, unenforced)
            grammars.append({"lark_grammar": lark})
        if request.answer:
            grammars.append({"name": "answer", **_answer_grammar(request.answer, unenforced)})
    except InvalidRequest as error:
        return CompileResult(problem=error.problem, param=error.param)
    except RecursionError:
        return CompileResult.invalid("it is too deep or too large")
    except ValueError as error:
        return CompileResult.invalid(str(error))
    grammar, limits = json.dumps({"grammars": grammars}), LLParserLimits(**GRAMMAR_LIMITS)
    if cause := LLMatcher.validate_grammar(grammar, limits=limits):
        return CompileResult.invalid(cause)
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits).compute_bitmask()
    return CompileResult(grammar, sorted(unenforced))


def _answer_grammar(answer: Constraint, unenforced: set[str]) -> dict[str, Any]:
    match answer.kind:
        case "json_schema":
            shortfalls = Shortfalls(answer.param, "its schema", answer.strict, unenforced)
            return {"json_schema": styled(enforceable(json.loads(answer.text), shortfalls))}
        case "choice":  # As one terminal, any number of them costs the parser one item.
            choices = (json.dumps(each, ensure_ascii=False) for each in json.loads(answer.text))
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(choices)}"}
        case "regex":
            return dict(json.loads(grammar_from("regex", answer.text))["grammars"][0])
        case "grammar":
            return {"lark_grammar": grammar_from("grammar", answer.text)}


def _answer() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=CompileRequest)
    sys.stdout.buffer.write(msgspec.json.encode(compile_grammar(request)))


if __name__ == "__main__":
    signal.alarm(LIMIT_S)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer).start()
