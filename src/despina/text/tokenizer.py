"""A checkpoint's tokenizer: `transformers` loads it, and its Rust backend does the work."""

import asyncio
import hashlib
import inspect
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from despina.errors import InvalidRequest, StartupError
from despina.models.config import read_json
from despina.protocol.attachments import TokenizerSpec
from despina.system import trust
from despina.system.logs import current_logging
from despina.text.detokenizer import Vocabulary

_INLINE_CHARS = 1024  # Shorter texts are encoded inline: a thread would cost more.
_FIRST_WINDOW_CHARS = 65536
_CUT_TOKENS = 64  # A bound on the extra tokens that truncating a text can cause.
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")
_TEXT_SUFFIXES = (".json", ".jinja", ".txt")


class Tokenizer:
    def __init__(self, pretrained: Any, eos_token_ids: Sequence[int]) -> None:
        self.eos_token_ids = list(eos_token_ids)
        self._pretrained = pretrained
        self.pretrained = pretrained
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()  # Some tokenizer.json files keep these from training.
        self._backend.no_padding()
        self.vocabulary = Vocabulary(self._backend)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Blocks for seconds, most of them spent importing `transformers`."""
        if not has_tokenizer(folder):
            raise StartupError(
                f"{folder} has no tokenizer. Copy tokenizer.json and tokenizer_config.json into "
                "it from the model that it was made from."
            )
        from transformers import AutoTokenizer, logging

        if current_logging().as_json:
            logging.disable_default_handler()
            logging.enable_propagation()
        trusted = trust.trusts_remote_code()
        try:
            with _as_plain_utf8(folder) as readable:
                pretrained = AutoTokenizer.from_pretrained(readable, trust_remote_code=trusted)
        except Exception as error:  # The Rust backend raises nothing more specific.
            if "trust_remote_code" in str(error):
                raise StartupError(f"The tokenizer in {folder} has code. {trust.ADVICE}.") from None
            raise StartupError(
                f"The tokenizer in {folder} cannot be loaded: {str(error).strip().rstrip('.')}. "
                "Check tokenizer.json and tokenizer_config.json, or download them again."
            ) from error
        if not hasattr(pretrained, "backend_tokenizer"):
            raise StartupError(f"The tokenizer in {folder} needs a tokenizer.json. Add that file.")
        return cls(pretrained, _eos_token_ids(folder, pretrained.eos_token_id))

    @cached_property
    def chat_template(self) -> str:
        """The template's source, or all of them if there are several. Empty if there is none."""
        template = self._pretrained.chat_template or ""
        return "".join(template.values()) if isinstance(template, dict) else str(template)

    @cached_property
    def spec(self) -> TokenizerSpec:
        source: str = self._backend.to_str()
        digest = hashlib.sha256(f"{self.eos_token_ids}{source}".encode()).digest()
        return TokenizerSpec(digest, source, self.eos_token_ids)

    async def encode(
        self, text: str, *, add_special_tokens: bool = True, max_seq_len: int | None = None
    ) -> list[int]:
        """A text whose beginning alone exceeds `max_seq_len` is refused without reading it all."""
        if len(text) <= _INLINE_CHARS:
            return self._encode(text, add_special_tokens)
        if max_seq_len is not None:
            window = max(_FIRST_WINDOW_CHARS, 6 * max_seq_len)
            while window < len(text):
                count = len(await asyncio.to_thread(self._encode, text[:window], False))
                if count > max_seq_len + _CUT_TOKENS:
                    raise InvalidRequest(
                        f"has about {count * len(text) // window} tokens ({len(text)} characters), "
                        f"but the maximum sequence length is {max_seq_len}, output included. "
                        "Shorten it, or raise --max-seq-len.",
                        param="prompt",
                    )
                window *= 2
        return await asyncio.to_thread(self._encode, text, add_special_tokens)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Decode a text from its beginning. For a continuation, use a `Detokenizer`."""
        text: str = self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens)
        return text

    async def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for a conversation. It holds its special tokens already."""
        if not self.chat_template:
            raise InvalidRequest(
                "This model has no chat template, so it cannot chat. Send it a plain prompt "
                "(/v1/completions), or add a chat_template.jinja file to the checkpoint."
            )
        if not messages:
            raise InvalidRequest("is empty. Send at least one message.", param="messages")
        apply = self._pretrained.apply_chat_template
        variables = template_kwargs or {}
        if variables and (taken := variables.keys() & inspect.signature(apply).parameters.keys()):
            raise InvalidRequest(
                f"may hold only the template's own variables, not {min(taken)!r}. Remove it.",
                param="chat_template_kwargs",
            )
        try:
            text: str = await asyncio.to_thread(
                apply,
                list(messages),
                tools=tools,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequest(
                f"were refused by the model's chat template: {error}", param="messages"
            ) from error
        return text

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            # Of the backend's methods, only those for batches release the GIL.
            (encoding,) = self._backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except (TypeError, UnicodeError) as error:
            raise InvalidRequest("is not valid Unicode text.", param="prompt") from error
        token_ids: list[int] = encoding.ids
        return token_ids


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def _eos_token_ids(folder: Path, tokenizers_own: int | None) -> list[int]:
    """Chat models often name their end of turn in only one of the three places."""
    token_ids = []
    for path in (folder / "generation_config.json", folder / "config.json"):
        value = read_json(path).get("eos_token_id") if path.is_file() else None
        listed = [] if value is None else value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in listed):
            raise StartupError(
                f"eos_token_id in {path} must be a token id or a list of them, not {value!r}."
            )
        token_ids += [token for token in listed if token >= 0]
    if tokenizers_own is not None:
        token_ids.append(tokenizers_own)
    return list(dict.fromkeys(token_ids))


@contextmanager
def _as_plain_utf8(folder: Path) -> Iterator[Path]:
    """`folder`, or a stand-in if some file has a byte-order mark, which `transformers` refuses."""
    marked = {}
    for path in folder.iterdir():
        if path.suffix in _TEXT_SUFFIXES and path.is_file():
            with path.open("rb") as file:
                if (encoding := json.detect_encoding(file.read(4))) != "utf-8":
                    marked[path] = encoding
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="despina-") as stand_in:
        for path in folder.iterdir():
            if path in marked:
                text = path.read_text(marked[path], errors="replace")
                Path(stand_in, path.name).write_text(text, "utf-8")
            else:
                Path(stand_in, path.name).symlink_to(path.absolute())
        yield Path(stand_in)
