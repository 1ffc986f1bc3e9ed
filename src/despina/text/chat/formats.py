"""How each family of models writes a tool call and its reasoning.

A format is data, which the parser reads, the grammar enforces and `write_calls` spells out. Markup
is a tuple of pieces. The parser takes any white space, or none, between two of them.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from despina.protocol.settings import ReasoningParser, ToolCallParser
from despina.text.chat.conversation import as_json
from despina.text.chat.tools import Tools

Markup = tuple[str, ...]
# Where the prompt leaves the model: free to begin its reasoning, within it, or past it.
Opening = Literal["free", "reasoning", "answer"]


class Json(msgspec.Struct, frozen=True, tag=True):
    """The arguments are a JSON object."""


class Envelope(msgspec.Struct, frozen=True, tag=True):
    """The whole call is a JSON object, with the name under "name" and the arguments under `key`."""

    key: str


class Tags(msgspec.Struct, frozen=True, tag=True):
    """Each argument stands between tags. A string is written bare, and any other value as JSON."""

    before_key: Markup
    before_string: Markup
    before_json: Markup  # Where this is the same, only the schema tells "1" from 1.
    after_value: Markup


class Quoted(msgspec.Struct, frozen=True, tag=True):
    """As JSON, but with bare keys, and with strings unescaped between two of `quote`."""

    quote: str


class CallFormat(msgspec.Struct, frozen=True, kw_only=True):
    """open (before NAME after_name ARGUMENTS after) between (...) close."""

    arguments: Json | Envelope | Tags | Quoted = Json()
    open: Markup = ()
    before: Markup = ()
    after_name: Markup = ()
    after: Markup = ()
    between: Markup | None = ()  # None if a turn holds one call.
    close: Markup = ()
    call_id: str = ""  # This marker and an id may follow the name.
    bare: bool = False  # A call that begins the reply needs no `open`.


class ReasoningFormat(msgspec.Struct, frozen=True, kw_only=True):
    open: str
    close: str
    # In Harmony the reply is a series of messages, each with a header that names its channel.
    next_message: str = ""
    before_answer: str = ""

    @property
    def has_channels(self) -> bool:
        return bool(self.next_message)


class ReplyFormat(msgspec.Struct, frozen=True):
    """All that settles how one request's replies are read, and which grammar they follow."""

    calls: CallFormat
    tools: Tools | None
    reasoning: ReasoningFormat | None
    opening: Opening


HERMES = CallFormat(
    arguments=Envelope("arguments"),
    before=("<tool_call>", "\n"),
    after=("\n", "</tool_call>"),
    between=("\n",),
)
QWEN_XML = CallFormat(
    arguments=Tags(("<parameter=",), (">", "\n"), (">", "\n"), ("\n", "</parameter>", "\n")),
    before=("<tool_call>", "\n", "<function="),
    after_name=(">", "\n"),
    after=("</function>", "\n", "</tool_call>"),
    between=("\n",),
)
LLAMA = CallFormat(
    arguments=Envelope("parameters"), open=("<|python_tag|>",), between=(";", " "), bare=True
)
MISTRAL_LIST = CallFormat(
    arguments=Envelope("arguments"), open=("[TOOL_CALLS]", "["), between=(",", " "), close=("]",)
)
MISTRAL_SPACED_LIST = replace(MISTRAL_LIST, open=("[TOOL_CALLS]", " ", "["))
MISTRAL = CallFormat(before=("[TOOL_CALLS]",), after_name=("[ARGS]",), call_id="[CALL_ID]")
GEMMA4 = CallFormat(
    arguments=Quoted('<|"|>'), before=("<|tool_call>", "call:"), after=("<tool_call|>",)
)
HARMONY = CallFormat(
    before=("<|channel|>commentary to=functions.",),
    after_name=(" ", "<|constrain|>json<|message|>"),
    between=None,
)
DEEPSEEK_V31 = CallFormat(
    open=("<｜tool▁calls▁begin｜>",),
    before=("<｜tool▁call▁begin｜>",),
    after_name=("<｜tool▁sep｜>",),
    after=("<｜tool▁call▁end｜>",),
    close=("<｜tool▁calls▁end｜>",),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    before=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>",),
    after_name=("\n", "```json", "\n"),
    after=("\n", "```", "<｜tool▁call▁end｜>"),
    between=("\n",),
)


def _glm(*gap: str) -> CallFormat:
    before_value = ("</arg_key>", *gap, "<arg_value>")
    return CallFormat(
        arguments=Tags(("<arg_key>",), before_value, before_value, ("</arg_value>", *gap)),
        before=("<tool_call>",),
        after_name=gap,
        after=("</tool_call>",),
        between=gap,
    )


def _dsml(prefix: str, section: str) -> CallFormat:
    return CallFormat(
        arguments=Tags(
            (f'<{prefix}parameter name="',),
            ('" string="true">',),
            ('" string="false">',),
            (f"</{prefix}parameter>", "\n"),
        ),
        open=(f"<{prefix}{section}>", "\n"),
        before=(f'<{prefix}invoke name="',),
        after_name=('">', "\n"),
        after=(f"</{prefix}invoke>", "\n"),
        close=(f"</{prefix}{section}>",),
    )


GLM45, GLM47 = _glm("\n"), _glm()
DEEPSEEK_V32 = _dsml("｜DSML｜", "function_calls")
DEEPSEEK_V4, DEEPSEEK_V41 = _dsml("｜DSML｜", "tool_calls"), _dsml("｜DSML｜ ", "calls")

THINK = ReasoningFormat(open="<think>", close="</think>")
MISTRAL_THINK = ReasoningFormat(open="[THINK]", close="[/THINK]")
GEMMA4_THOUGHT = ReasoningFormat(open="<|channel>thought", close="<channel|>")
HARMONY_ANALYSIS = ReasoningFormat(
    open="<|channel|>analysis<|message|>",
    close="<|end|>",
    next_message="<|start|>assistant",
    before_answer="<|channel|>final<|message|>",
)

PLAIN_REPLY = ReplyFormat(HERMES, None, None, "answer")

# By the names that vLLM gives its parsers. The template chooses among a family's
# variants, and otherwise the first is taken.
CALL_FORMATS: dict[ToolCallParser, tuple[CallFormat, ...]] = {
    "hermes": (HERMES,),
    "qwen3_coder": (QWEN_XML,),
    "qwen3_xml": (QWEN_XML,),
    "mistral": (MISTRAL, MISTRAL_LIST, MISTRAL_SPACED_LIST),
    "gemma4": (GEMMA4,),
    "openai": (HARMONY,),
    "glm45": (GLM45, GLM47),
    "glm47": (GLM47, GLM45),
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "deepseek_v32": (DEEPSEEK_V32,),
    "deepseek_v4": (DEEPSEEK_V4, DEEPSEEK_V41),
    "llama3_json": (LLAMA,),  # Last, since its calls have no marker to tell them by.
    "llama4_json": (LLAMA,),
}
REASONING_FORMATS: dict[ReasoningParser, ReasoningFormat | None] = {
    "openai_gptoss": HARMONY_ANALYSIS,
    "gemma4": GEMMA4_THOUGHT,
    "mistral": MISTRAL_THINK,
    "qwen3": THINK,
    "deepseek_r1": THINK,
    "deepseek_v3": THINK,
    "glm45": THINK,
    "none": None,
}


def visible(*markups: Markup | None) -> Markup:
    """The pieces that are not white space."""
    return tuple(piece for markup in markups for piece in markup or () if not piece.isspace())


def all_markup(*formats: msgspec.Struct | None) -> Iterable[str]:
    """Every text that the formats hold."""
    for value in (x for each in formats if each for x in msgspec.structs.astuple(each)):
        if isinstance(value, msgspec.Struct):
            yield from all_markup(value)
        elif isinstance(value, str | tuple):
            yield "".join(value)


def write_calls(form: CallFormat, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
    """As a model would write them."""
    written = ["".join([*form.before, _write_call(form, *call), *form.after]) for call in calls]
    opening = () if form.bare else form.open
    return "".join([*opening, "".join(form.between or ()).join(written), *form.close])


def _write_call(form: CallFormat, name: str, arguments: dict[str, Any]) -> str:
    match form.arguments:
        case Envelope(key):
            return as_json({"name": name, key: arguments})
        case Tags() as tags:
            text = "".join(_write_tag(tags, *each) for each in arguments.items())
        case Quoted(quote):
            text = write_quoted(arguments, quote)
        case Json():
            text = as_json(arguments)
    return "".join([name, *form.after_name, text])


def _write_tag(tags: Tags, key: str, value: Any) -> str:
    is_string = isinstance(value, str)
    written = [*tags.before_string, value] if is_string else [*tags.before_json, as_json(value)]
    return "".join([*tags.before_key, key, *written, *tags.after_value])


def write_quoted(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write_quoted(x, quote)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(write_quoted(each, quote) for each in value) + "]"
    return f"{quote}{value}{quote}" if isinstance(value, str) else as_json(value)
