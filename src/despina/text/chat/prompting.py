"""What a chat adds to a completion: its template, its tools, and the model's reasoning."""

import asyncio
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from despina.errors import InvalidRequest
from despina.text import grammars
from despina.text.chat.conversation import Message, no_images, read_messages
from despina.text.chat.formats import Opening, ReplyFormat
from despina.text.chat.tools import Tool, Tools
from despina.text.grammars import Constraint
from despina.text.options import ChatOptions
from despina.text.tokenizer import Tokenizer

_LAST_TOKENS = 16  # Of a prompt: a template may open the reasoning there, or close it.
_ANY_ARGUMENTS = {"type": "object"}


class Chat:
    def __init__(self, tokenizer: Tokenizer, options: ChatOptions) -> None:
        self._tokenizer, self._options, self._tools = tokenizer, options, Tools.read(options)
        self._template = tokenizer.template_for(has_tools=self._tools is not None)
        self._continues = bool(options.get("continue_final_message"))
        if self._continues and options.get("add_generation_prompt"):
            raise InvalidRequest(
                "cannot be combined with add_generation_prompt. Drop one.",
                param="continue_final_message",
            )

    async def render(
        self, messages: Sequence[Message | Any], *, takes_images: bool = False
    ) -> tuple[str, list[Any]]:
        """The prompt and its images. Each message may still be as `read_messages` takes it."""
        offered = self._tools.offered if self._tools else ()
        variables = self._variables()

        def render() -> tuple[str, list[Any]]:
            read, template = read_messages(messages), self._template
            if not takes_images and any(each.images for each in read):
                raise no_images()
            return template.render(read, offered, variables), template.images_of(read)

        return await asyncio.to_thread(render)

    def reply_format(self, prompt: list[int]) -> ReplyFormat | None:
        """None if the reply can only be plain content."""
        template, opening = self._template, self._opening(prompt)
        reasoning = template.reasoning_format
        if reasoning and opening == "answer" and not reasoning.has_channels:
            reasoning = None
        if not (self._tools or reasoning):
            return None
        return ReplyFormat(template.call_format, self._tools, reasoning, opening)

    async def grammar(self, form: ReplyFormat | None, answer: Constraint | None) -> str | None:
        tools = self._tools
        if not (answer or (tools and tools.need_grammar)):
            return None
        if form is None:
            return await grammars.compiled(answer)
        if tools:
            # What the grammar does not depend on is left out, so that more requests share one.
            allowed = {
                name: Tool(name, None, each.schema, each.strict)
                if each.strict or tools.required
                else Tool(name, None, _ANY_ARGUMENTS)
                for name, each in tools.allowed.items()
            }
            form = replace(form, tools=replace(tools, offered=[], allowed=allowed))
            answer = None if tools.required else answer
        return await grammars.compiled(answer, form, self._tokenizer.markup_tokens(form))

    def _variables(self) -> dict[str, Any]:
        options, effort = self._options, self._options.get("reasoning_effort")
        variables = dict(self._tokenizer.template_variables)
        if effort:
            thinks = effort != "none"
            variables |= {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}
        own = options.get("chat_template_kwargs") or {}
        if taken := self._tokenizer.reserved_variable(own):
            raise InvalidRequest(
                f"may hold only the template's own variables, not {taken!r}. Remove it.",
                param="chat_template_kwargs",
            )
        return (
            variables
            | own
            | {
                "add_generation_prompt": options.get("add_generation_prompt", not self._continues),
                "continue_final_message": self._continues,
            }
        )

    def _opening(self, prompt: list[int]) -> Opening:
        if not (reasoning := self._template.reasoning_format):
            return "answer"
        try:
            ending = self._tokenizer.decode(prompt[-_LAST_TOKENS:], skip_special_tokens=False)
        except OverflowError:  # The ids are the client's own, and will be refused by name.
            return "answer"
        if ending.rstrip().endswith(reasoning.open):
            return "reasoning"
        return "answer" if self._continues or ending.rstrip().endswith(reasoning.close) else "free"
