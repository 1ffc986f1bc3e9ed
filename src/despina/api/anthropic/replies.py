"""A reply as Anthropic's message, and as its stream of events."""

import secrets
from typing import Any

from despina.api.anthropic.errors import error_object
from despina.api.llms.blocks import Block, BlockReply
from despina.errors import DespinaError
from despina.text.chat.conversation import ToolCall, arguments_of
from despina.text.completion import outcome

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    def __init__(self, model: str, prompt_tokens: int, *, streams: bool) -> None:
        super().__init__(prompt_tokens, streams=streams)
        # Nothing checks a signature, but clients send back only the thinking that has one.
        self._signature = secrets.token_hex(16)
        self._heading = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def on_first_token(self) -> None:
        usage = self._usage() | {"output_tokens": 0}
        empty = {"content": (), "stop_reason": None, "stop_sequence": None, "usage": usage}
        self.emit("message_start", message=self._heading | empty)

    def on_block_start(self, block: Block) -> None:
        self.emit("content_block_start", index=block.index, content_block=self._content(block))

    def on_block_text(self, block: Block, text: str) -> None:
        kind, key = _DELTAS[block.kind]
        self.emit("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def on_block_end(self, block: Block) -> None:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": self._signature}
            self.emit("content_block_delta", index=block.index, delta=signature)
        self.emit("content_block_stop", index=block.index)

    def on_end(self) -> dict[str, Any]:
        reason, stop = outcome(self.latest), self.latest.stop_reason
        ending: dict[str, Any] = {"stop_reason": "end_turn", "stop_sequence": None}
        if reason != "stop":
            ending["stop_reason"] = "max_tokens" if reason == "length" else "tool_use"
        elif isinstance(stop, str):
            ending = {"stop_reason": "stop_sequence", "stop_sequence": stop}
        usage = self._usage()
        usage["output_tokens_details"] = {"thinking_tokens": self.latest.reasoning_tokens}
        self.emit("message_delta", delta=ending, usage=usage)
        self.emit("message_stop")
        content = list(map(self._content, self.blocks))
        return self._heading | {"content": content, **ending, "usage": usage}

    def on_error(self, error: DespinaError) -> None:
        self.emit("error", error=error_object(error))

    def _content(self, block: Block) -> dict[str, Any]:
        if call := block.call:
            arguments = arguments_of(ToolCall(call.id, call.name, block.text))
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        signature = self._signature if block.pieces else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}

    def _usage(self) -> dict[str, Any]:
        """Anthropic's `input_tokens` leaves out the cached ones."""
        return {
            "input_tokens": self.prompt_tokens - self.latest.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self.latest.cached_tokens,
            "output_tokens": self.output_tokens,
        }
