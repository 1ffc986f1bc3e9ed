"""The forms in which people give prompts and conversations."""

import asyncio
from collections.abc import Sequence
from typing import Any

from despina.errors import InvalidRequest
from despina.text.batch import naming_row
from despina.text.chat.prompting import Chat
from despina.text.generator import TextGenerator
from despina.text.options import Options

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
    llm: TextGenerator, prompts: Sequence[Prompt], options: Options, images: Sequence[Any] = ()
) -> list[list[int]]:
    """Each prompt gets the `images`."""
    adds = options.get("add_special_tokens") is not False
    return await _encode_all(llm, [(each, images) for each in prompts], options, adds)


async def encode_chats(
    llm: TextGenerator, chat: Chat, conversations: Sequence[Sequence[Any]], options: Options
) -> list[list[int]]:
    """Templates write the special tokens themselves, so by default none are added."""
    texts = [await chat.render(each, takes_images=bool(llm.images)) for each in conversations]
    return await _encode_all(llm, texts, options, bool(options.get("add_special_tokens")))


async def _encode_all(
    llm: TextGenerator,
    prompts: Sequence[tuple[Prompt, Sequence[Any]]],
    options: Options,
    add_special_tokens: bool,
) -> list[list[int]]:
    encoded, most = [], _most_tokens(llm, options)
    for row, (prompt, images) in enumerate(prompts):
        if images and (most or not isinstance(prompt, str)):
            raise InvalidRequest("Images need a prompt as text, with no truncate_prompt_tokens.")
        if isinstance(prompt, str):
            if row:
                await asyncio.sleep(0)  # Many short texts must not hold up the streams either.
            with naming_row(row, len(prompts)):
                if most:
                    prompt = await llm.tokenizer.encode_end(prompt, most, add_special_tokens)
                else:
                    prompt = await llm.encode(prompt, images, add_special_tokens=add_special_tokens)
        encoded.append(prompt[-most:] if most else prompt)
    return encoded


def _most_tokens(llm: TextGenerator, options: Options) -> int | None:
    most, max_seq_len = options.get("truncate_prompt_tokens"), llm.tokens.info.max_seq_len
    if most == -1:
        return max(max_seq_len - (options.get("max_tokens") or 1), 1)
    if most is not None and not 1 <= most <= max_seq_len:
        raise InvalidRequest(
            f"must be from 1 to {max_seq_len}, or -1, not {most}.", param="truncate_prompt_tokens"
        )
    return most


def _is_token_ids(given: Any) -> bool:
    return isinstance(given, list) and set(map(type, given)) <= {int}
