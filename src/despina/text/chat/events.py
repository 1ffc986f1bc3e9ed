"""What a chat reply is made of, in the order in which the model writes it."""

import msgspec

from despina.text.chat.conversation import ToolCall


class Text(msgspec.Struct, gc=False):
    text: str
    end: int = 0  # Where it ends in the model's whole output, in characters.


class Reasoning(msgspec.Struct, gc=False):
    text: str


class CallStart(msgspec.Struct, gc=False):
    index: int  # Among the reply's calls.
    id: str
    name: str


class CallArguments(msgspec.Struct, gc=False):
    """More of the JSON of the call that has started."""

    index: int
    text: str


class CallEnd(msgspec.Struct, gc=False):
    """Follows every start, even if the reply is cut short."""

    call: ToolCall
    is_whole: bool


Event = Text | Reasoning | CallStart | CallArguments | CallEnd
