"""The grammar of a whole chat reply: free reasoning, and then calls or an answer."""

from collections.abc import Mapping

from despina.errors import InvalidRequest
from despina.text.chat.formats import CallFormat, Envelope, Json, ReplyFormat
from despina.text.chat.tools import Tool, Tools
from despina.text.grammars.arguments import Arguments
from despina.text.grammars.json_schemas import Shortfalls, enforceable
from despina.text.grammars.lark import ANY_TEXT, Rules, literal, one_of

_GAP = r"/\n{0,2}/"
_NOT_JSON = r"/[^{\s](?s:.*)/"


def reply_grammar(
    form: ReplyFormat, has_answer: bool, token_ids: Mapping[str, int], unenforced: set[str]
) -> str:
    """The answer is another grammar, named @answer. Without one, it is any text."""
    rules, reasoning, tools = Rules(token_ids), form.reasoning, form.tools
    is_open = reasoning is not None and form.opening != "answer"
    has_channels = reasoning is not None and reasoning.has_channels
    is_free = not (has_answer or has_channels or (tools and tools.required))
    replies = [_calls(rules, form.calls, tools, is_free, unenforced)] if tools else []
    if not (tools and tools.required):
        free = _NOT_JSON if form.calls.bare else ANY_TEXT
        header = rules.markup(reasoning.before_answer if reasoning and is_open else "")
        replies.append(f"{header} {'@answer' if has_answer else free}")
    if not (reasoning and is_open):
        return rules.text(one_of(replies))
    gap = "" if has_channels else _GAP
    thought = f"{rules.until(reasoning.close)} {rules.markup(reasoning.next_message)} {gap}"
    if form.opening == "free":
        thought = f"({gap} {rules.markup(reasoning.open)} {thought})?"
    return rules.text(f"{thought} {one_of(replies)}")


def _calls(
    rules: Rules, form: CallFormat, tools: Tools, after_text: bool, unenforced: set[str]
) -> str:
    choices = []
    for tool in tools.allowed.values():
        shortfalls = Shortfalls("tools", f"the schema of {tool.name}", tool.strict, unenforced)
        try:
            choices.append(_call(rules, form, tool, shortfalls))
        except ValueError as error:
            cause = " ".join(str(error).split())[:500].rstrip(".")
            raise InvalidRequest(
                f"gives {tool.name} a schema that is not valid: {cause}. Correct it.", param="tools"
            ) from None
    call = rules.rule(f"{one_of(choices)} {rules.markup(*form.after)}")
    more = ""
    if tools.parallel and form.between is not None:
        more = f"({rules.markup(*form.between, *form.before)} {call})*"
    if form.bare:
        opening = f"({rules.markup(*form.open)})?"
    elif after_text:
        trigger, *rest = *form.open, *form.before
        opening = f"{rules.until(trigger)} {rules.markup(*rest)}"
    else:
        gap = "" if form.between is None else _GAP
        opening = f"{gap} {rules.markup(*form.open, *form.before)}"
    return f"{opening} {call} {more} {rules.markup(*form.close)}"


def _call(rules: Rules, form: CallFormat, tool: Tool, shortfalls: Shortfalls) -> str:
    schema = enforceable({"type": "object"} | tool.schema, shortfalls)
    match form.arguments:
        case Envelope(key):
            # In JSON's own lexemes, so that a bare call and a JSON answer can begin alike.
            lexemes = "{", '"name"', ": ", literal(tool.name), ", ", literal(key), ": "
            return f'{" ".join(map(literal, lexemes))} {rules.json(schema)} "}}"'
        case Json():
            arguments = rules.json(schema)
        case syntax:
            arguments = Arguments(rules, syntax, schema, shortfalls).expression()
    return f"{literal(tool.name)} {rules.markup(*form.after_name)} {arguments}"
