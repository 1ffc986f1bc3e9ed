"""A checkpoint's tokenizer: `transformers` loads it, and its Rust backend does the work."""

import asyncio
import hashlib
import inspect
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import jinja2

from despina.errors import InvalidRequest, PromptTooLong, StartupError
from despina.models.files import read_json
from despina.models.overrides import overridden
from despina.protocol.attachments import TokenizerSpec
from despina.protocol.settings import EngineSettings
from despina.system import trust
from despina.system.logs import current_logging
from despina.text.chat.formats import ReplyFormat, all_markup
from despina.text.chat.template import ChatTemplate
from despina.text.detokenizer import Vocabulary

_INLINE_CHARS = 1024  # Shorter texts are encoded inline: a thread would cost more.
_FIRST_WINDOW_CHARS = 65536
_CUT_TOKENS = 64  # A bound on the extra tokens that truncating a text can cause.
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt")
_TEXT_SUFFIXES = (".json", ".jinja", ".txt")


class Tokenizer:
    def __init__(
        self, pretrained: Any, eos_token_ids: Sequence[int], settings: EngineSettings
    ) -> None:
        self.eos_token_ids = list(eos_token_ids)
        self.pretrained = pretrained
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()  # Some tokenizer.json files keep these from training.
        self._backend.no_padding()
        self.vocabulary = Vocabulary(self._backend)
        self._markup_tokens: dict[object, dict[str, int]] = {}
        self._frames: dict[int, list[tuple[int | None, int, int]]] = {}
        apply, added = pretrained.apply_chat_template, self.vocabulary.added_ids
        pretrained.chat_template = (
            _given_template(settings.chat_template) or pretrained.chat_template
        )
        sources = pretrained.chat_template or {}
        sources = sources if isinstance(sources, dict) else {"default": sources}
        self.chat_template: str = sources.get("default", "")
        self.vocab_size: int = len(pretrained)
        self.description = {
            "tokenizer_class": type(pretrained).__name__,
            "vocab_size": self.vocab_size,
            "chat_template": self.chat_template or None,
            **{
                f"{x}_token": getattr(pretrained, f"{x}_token")
                for x in ("bos", "eos", "pad", "unk")
            },
        }
        parsers = settings.tool_call_parser, settings.reasoning_parser
        self._templates = {
            name: ChatTemplate(partial(apply, chat_template=source), source, added, *parsers)
            for name, source in sources.items()
            if name in ("default", "tool_use")
        }
        self._reserved = inspect.signature(apply).parameters.keys()
        self.template_variables = settings.default_chat_template_kwargs or {}
        if taken := self.reserved_variable(self.template_variables):
            raise StartupError(
                f"default_chat_template_kwargs may hold only the template's own variables, not "
                f"{taken!r}. Remove it."
            )

    @classmethod
    def load(
        cls, folder: Path, settings: EngineSettings | None = None, checkpoint: Path | None = None
    ) -> Self:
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
        settings, folders = settings or EngineSettings(), [folder, checkpoint or folder]
        eos_token_ids = _eos_token_ids(folders, settings.hf_overrides, pretrained.eos_token_id)
        return cls(pretrained, eos_token_ids, settings)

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
                    raise PromptTooLong(count * len(text) // window, max_seq_len, is_estimate=True)
                window *= 2
        return await asyncio.to_thread(self._encode, text, add_special_tokens)

    async def encode_end(self, text: str, num_tokens: int, add_special_tokens: bool) -> list[int]:
        """At least that many of the text's last tokens, without reading much more of it."""
        window = max(_FIRST_WINDOW_CHARS, 6 * num_tokens)
        while True:
            token_ids = await self.encode(text[-window:], add_special_tokens=add_special_tokens)
            if window >= len(text) or len(token_ids) > num_tokens + _CUT_TOKENS:
                return token_ids
            window *= 2

    async def encode_beginnings(self, texts: Sequence[str], num_tokens: int) -> list[list[int]]:
        """With no special tokens. A text that has many more than that is not read to its end."""

        def encode() -> list[list[int]]:
            window = max(_FIRST_WINDOW_CHARS, 6 * num_tokens)
            encoded = self._encode_all([text[:window] for text in texts], False)
            for row, text in enumerate(texts):
                size = window
                while size < len(text) and len(encoded[row]) <= num_tokens + _CUT_TOKENS:
                    encoded[row] = self._encode(text[: (size := 2 * size)], False)
            return encoded

        return (
            encode() if sum(map(len, texts)) <= _INLINE_CHARS else await asyncio.to_thread(encode)
        )

    def frame(self, num_texts: int) -> list[tuple[int | None, int, int]]:
        """For each token of a probe: its text, or None if it is special; its id; its segment."""
        if num_texts not in self._frames:
            probe = self._backend.encode(*["a"] * num_texts)
            columns = probe.sequence_ids, probe.ids, probe.type_ids
            self._frames[num_texts] = [*zip(*columns, strict=True)]
        return self._frames[num_texts]

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Decode a text from its beginning. For a continuation, use a `Detokenizer`."""
        (text,) = self._backend.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)
        return str(text)

    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        """The tokens as the vocabulary spells them."""
        return [self._backend.id_to_token(each) for each in token_ids]

    def template_for(self, *, has_tools: bool) -> ChatTemplate:
        """A checkpoint may have several templates, of which one is for tools."""
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InvalidRequest(
                "This model has no chat template, so it cannot chat. Send it a plain prompt "
                "(/v1/completions), or start the server with --chat-template."
            )
        return self._templates[name]

    def reserved_variable(self, variables: Mapping[str, Any]) -> str | None:
        """One that `transformers` would take for an argument of its own."""
        return min(variables.keys() & self._reserved, default=None)

    def markup_tokens(self, form: ReplyFormat) -> Mapping[str, int]:
        """The ids of the tokens that a reply's markup is written with, by their texts."""
        key = form.calls if form.tools else None, form.reasoning
        if key not in self._markup_tokens:
            markup, special = "\0".join(all_markup(*key)), self.vocabulary.special_ids
            self._markup_tokens[key] = {
                text: token_id
                for text, token_id in self.vocabulary.added_ids.items()
                # To llguidance, any other added token is the plain text that it spells.
                if text in markup and (text in special or text[0] + text[-1] == "<>")
            }
        return self._markup_tokens[key]

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._encode_all([text], add_special_tokens)[0]

    def _encode_all(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        try:
            # Of the backend's methods, only those for batches release the GIL.
            encoded = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        except (TypeError, UnicodeError) as error:
            raise InvalidRequest("is not valid Unicode text.", param="prompt") from error
        return [each.ids for each in encoded]


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def _given_template(setting: str | None) -> str | None:
    if setting is None:
        return None
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        is_source = "{{" in setting or "{%" in setting
        data = setting.encode() if is_source else Path(setting).expanduser().read_bytes()
        source = data.decode(json.detect_encoding(data))
        render_jinja_template([], chat_template=source)  # With nothing to render, it only compiles.
    except (OSError, UnicodeError, jinja2.TemplateSyntaxError) as error:
        raise StartupError(
            f"chat_template cannot be used: {str(error).rstrip('.')}. Give a file that holds a "
            "Jinja template."
        ) from None
    return source


def _eos_token_ids(
    folders: Sequence[Path], overrides: Mapping[str, Any] | None, tokenizers_own: int | None
) -> list[int]:
    """Chat models often name their end of turn in only one of the three places."""
    token_ids = []
    for path in (x / name for x in folders for name in ("generation_config.json", "config.json")):
        config = read_json(path) if path.is_file() else {}
        value = overridden(config, overrides if path.name == "config.json" else None).get(
            "eos_token_id"
        )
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
