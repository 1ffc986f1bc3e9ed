"""A reply as a series of blocks, which is how Responses and Messages both see it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from aiohttp import web

from despina.api.bodies import encode_json, event_stream, json_reply
from despina.errors import DespinaError
from despina.repository.completions import current_completion
from despina.text.batch import Batch
from despina.text.chat.events import CallArguments, CallEnd, CallStart, Reasoning, Text
from despina.text.generator import TextDelta

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    call: CallStart | None = None
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ABC):
    """A stream and a whole reply run the same code, but only a stream keeps the events."""

    def __init__(self, prompt_tokens: int, *, streams: bool) -> None:
        self.prompt_tokens, self.output_tokens, self.blocks = prompt_tokens, 0, list[Block]()
        self.latest = TextDelta(0, "", [])
        self._streams, self._unsent = streams, list[bytes]()
        self._open: Block | None = None

    def on_request(self) -> None:  # noqa: B027
        """Before any token has come."""

    def on_first_token(self) -> None:  # noqa: B027
        """`latest` then tells how much of the prompt was cached."""

    @abstractmethod
    def on_block_start(self, block: Block) -> None: ...

    @abstractmethod
    def on_block_text(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def on_block_end(self, block: Block) -> None: ...

    @abstractmethod
    def on_end(self) -> dict[str, Any]:
        """Gives the whole reply."""

    @abstractmethod
    def on_error(self, error: DespinaError) -> None:
        """Of a stream that has begun."""

    def emit(self, kind: str, **fields: Any) -> None:
        if self._streams:
            data = encode_json({"type": kind, **fields})
            self._unsent.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))

    async def send(self, request: web.Request, batch: Batch[TextDelta]) -> web.StreamResponse:
        with batch:
            self.on_request()
            if not self._streams:
                async for _, delta in batch:
                    self._add(delta)
                return json_reply(self.on_end())
            stream = event_stream()
            await stream.prepare(request)
            try:
                await stream.write(self._take())
                async for _, delta in batch:
                    self._add(delta)
                    await stream.write(self._take())
                self.on_end()
            except DespinaError as error:
                current_completion().failed = True
                self.on_error(error)
            await stream.write_eof(self._take())
            return stream

    def _take(self) -> bytes:
        unsent, self._unsent = self._unsent, []
        return b"".join(unsent)

    def _add(self, delta: TextDelta) -> None:
        is_first, self.latest = not self.output_tokens, delta
        self.output_tokens += len(delta.token_ids)
        if is_first:
            self.on_first_token()
        for event in delta.events:
            match event:
                case Text(text):
                    self._grow("text", text)
                case Reasoning(text):
                    self._grow("reasoning", text)
                case CallArguments(text=text):
                    self._grow("call", text)
                case CallStart():
                    self._start("call", event)
                case CallEnd(is_whole=is_whole):
                    self._end(is_whole)
        if delta.finish_reason:
            self._end(delta.finish_reason != "length")

    def _start(self, kind: Kind, call: CallStart | None = None) -> Block:
        self._end(is_whole=True)
        block = self._open = Block(kind, len(self.blocks), call)
        self.blocks.append(block)
        self.on_block_start(block)
        return block

    def _grow(self, kind: Kind, text: str) -> None:
        block = self._open if self._open and self._open.kind == kind else self._start(kind)
        block.pieces.append(text)
        self.on_block_text(block, text)

    def _end(self, is_whole: bool) -> None:
        if block := self._open:
            self._open, block.is_whole = None, is_whole
            self.on_block_end(block)
