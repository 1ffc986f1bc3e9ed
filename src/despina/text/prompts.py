"""The forms in which people give prompts and conversations."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from despina.errors import InvalidRequest
from despina.text.batch import naming_row
from despina.text.generator import TextGenerator
from despina.text.options import ChatOptions, Options

Prompt = str | list[int]


def split_prompts(given: Any) -> list[Prompt]:
    """Read a text, a list of token ids, or a list of either."""
    if isinstance(given, str) or _is_token_ids(given):
        return [given]
    if isinstance(given, list) and all(isinstance(p, str) or _is_token_ids(p) for p in given):
        return given
    raise InvalidRequest(
        "must be a string, a list of token ids, or a list of strings or of such lists.",
        param="prompt",
    )


def split_chats(given: Any) -> list[list[Any]]:
    """Read a list of messages, or a list of such lists."""
    if not isinstance(given, list):
        raise InvalidRequest(
            'must be a list, such as [{"role": "user", "content": "Hello"}].', param="messages"
        )
    return given if given and all(isinstance(each, list) for each in given) else [given]


async def encode_prompts(
    llm: TextGenerator, prompts: Sequence[Prompt], options: Options
) -> list[list[int]]:
    return await _encode_all(llm, prompts, options.get("add_special_tokens") is not False)


async def encode_chats(
    llm: TextGenerator, conversations: Sequence[Sequence[Any]], options: ChatOptions
) -> list[list[int]]:
    """Templates write the special tokens themselves, so by default none are added."""
    texts = [
        await llm.tokenizer.render_chat(
            [_plain_message(index, message) for index, message in enumerate(messages)],
            add_generation_prompt=options.get("add_generation_prompt") is not False,
            template_kwargs=options.get("chat_template_kwargs"),
        )
        for messages in conversations
    ]
    return await _encode_all(llm, texts, bool(options.get("add_special_tokens")))


async def _encode_all(
    llm: TextGenerator, prompts: Sequence[Prompt], add_special_tokens: bool
) -> list[list[int]]:
    encoded = []
    for row, prompt in enumerate(prompts):
        if isinstance(prompt, str):
            if row:
                await asyncio.sleep(0)  # Many short texts must not hold up the streams either.
            with naming_row(row, len(prompts)):
                prompt = await llm.encode(prompt, add_special_tokens=add_special_tokens)
        encoded.append(prompt)
    return encoded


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


def _is_token_ids(given: Any) -> bool:
    return isinstance(given, list) and set(map(type, given)) <= {int}
