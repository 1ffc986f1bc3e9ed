"""What a chat adds to a completion: its template, its tools, and the model's reasoning."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from despina.errors import InvalidRequest
from despina.text import grammars
from despina.text.chat.parser import END_OF_THINK, THINK, ReplyReader
from despina.text.chat.tools import Tools, format_of, taught, with_parsed_calls
from despina.text.grammars import Constraint
from despina.text.options import ChatOptions
from despina.text.tokenizer import Tokenizer

_LAST_TOKENS = 4  # Of a prompt: a template may open the reasoning there, or close it.


class Chat:
    def __init__(self, tokenizer: Tokenizer, options: ChatOptions) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._tools, self._form = Tools.read(options), format_of(tokenizer.chat_template)
        self._added = tokenizer.vocabulary.added_ids

    async def render(self, given: Sequence[Any]) -> str:
        messages = [with_parsed_calls(_plain_message(*each), each[0]) for each in enumerate(given)]
        tools, is_known = self._tools, self._form.known_to_template
        return await self._tokenizer.render_chat(
            messages if is_known else taught(messages, tools),
            tools=tools.offered if tools and is_known else None,
            add_generation_prompt=self._options.get("add_generation_prompt") is not False,
            template_kwargs=self._options.get("chat_template_kwargs"),
        )

    def reader(self, prompt: list[int]) -> Callable[[], ReplyReader] | None:
        may_think, is_thinking = self._thinking(prompt)
        if not (self._tools or may_think or is_thinking):
            return None
        return partial(
            ReplyReader, self._form, self._tools, may_think=may_think, is_thinking=is_thinking
        )

    async def grammar(self, prompt: list[int], answer: Constraint | None) -> str | None:
        """The model reasons freely first, if it is one that does."""
        tools, (may_think, is_thinking) = self._tools, self._thinking(prompt)
        if not (answer or (tools and (tools.required or tools.strict))):
            return None
        markers = self._form.marker, "</tool_call>", "[ARGS]", THINK, END_OF_THINK
        spell = {x: f"<[{self._added[x]}]>" if x in self._added else json.dumps(x) for x in markers}
        thought = f"TEXT {spell[END_OF_THINK]} /\\n{{0,2}}/" * (may_think or is_thinking)
        rules = [
            f"start: ({spell[THINK]} {thought})? reply" if may_think else f"start: {thought} reply",
            "TEXT: /(?s:.*)/",
        ]
        if tools:
            answer = None if tools.required else answer
            rules += self._tool_rules(tools, spell, has_answer=answer is not None)
        else:
            rules.append("reply: @answer")
        return await grammars.compiled(Constraint("lark", "\n".join(rules), "tools"), answer)

    def _tool_rules(self, tools: Tools, spell: Mapping[str, str], *, has_answer: bool) -> list[str]:
        form, is_free = self._form, not (tools.required or has_answer)
        is_spelt_out = is_free and not form.bare and form.marker not in self._added
        if not is_free:
            reply = "reply: calls" + " | @answer" * has_answer
        elif is_spelt_out:
            reply = f"reply: TEXT | head calls\nhead[lazy]: TEXT {spell[form.marker]}"
        else:
            reply = r"reply: calls | /[^{\s](?s:.*)/" if form.bare else "reply: TEXT calls?"
        return [reply, tools.rules(form, spell, after_marker=is_spelt_out)]

    def _thinking(self, prompt: list[int]) -> tuple[bool, bool]:
        """Whether the reply may open a reasoning, and whether the prompt has done so."""
        if not {THINK, END_OF_THINK} <= self._added.keys():
            return False, False
        opened, closed = (self._added[x] in prompt[-_LAST_TOKENS:] for x in (THINK, END_OF_THINK))
        return not (opened or closed), opened and not closed


def _plain_message(index: int, message: Any) -> dict[str, Any]:
    """The message as chat templates expect it: with a role, and one string of content."""

    def refuse(problem: str) -> InvalidRequest:
        return InvalidRequest(f"at index {index} {problem}", param="messages")

    if not isinstance(message, Mapping):
        raise refuse('must look like {"role": "user", "content": "Hello"}.')
    role, content = message.get("role"), message.get("content")
    if not role or not isinstance(role, str):
        raise refuse("needs a role, such as system, user or assistant.")
    if isinstance(content, list):
        content = [part if isinstance(part, str) else _text_of(part) for part in content]
        if None in content:
            raise refuse(
                'has a part that is not text. Only {"type": "text", "text": ...} is supported.'
            )
        content = "\n".join(content)
    elif content is None and role == "assistant":
        content = ""
    elif not isinstance(content, str):
        raise refuse("needs content: a string, or a list of text parts.")
    # Clients send back whole replies, with null in every unused field; templates test for keys.
    others = {key: value for key, value in message.items() if value is not None}
    return others | {"role": "system" if role == "developer" else role, "content": content}


def _text_of(part: Any) -> str | None:
    text = part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else None
    return text if isinstance(text, str) else None
