"""A reply as OpenAI's response object, and as its stream of events."""

import time
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from typing import Any

from despina.api.llms.blocks import Block, BlockReply
from despina.api.llms.models import Model
from despina.api.openai.errors import error_body
from despina.api.openai.logprobs import content_logprobs
from despina.api.openai.responses.requests import ReasoningConfig, ResponsesRequest, TextConfig
from despina.api.openai.responses.store import item_id, new_response_id
from despina.errors import DespinaError

# For each kind of block, the prefix of its id and of its events.
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponseReply(BlockReply):
    def __init__(
        self,
        body: ResponsesRequest,
        model: Model,
        prompt_tokens: int,
        on_done: Callable[[dict[str, Any]], None],
    ) -> None:
        super().__init__(prompt_tokens, streams=body.get("stream", False))
        self._vocabulary, self._on_done = model.llm.tokenizer.vocabulary, on_done
        self._id, self._sequence_numbers = new_response_id(), count()
        self._logprobs: dict[int, list[Any]] = defaultdict(list)  # By block.
        self._response: dict[str, Any] = _settings_of(body) | {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
        }

    def emit(self, kind: str, **fields: Any) -> None:
        super().emit(kind, sequence_number=next(self._sequence_numbers), **fields)

    def on_request(self) -> None:
        self.emit("response.created", response=self._response)
        self.emit("response.in_progress", response=self._response)

    def on_block_start(self, block: Block) -> None:
        item = self._item(block) | {"status": "in_progress"}
        item |= {} if block.call else {"content": []}
        self.emit("response.output_item.added", output_index=block.index, item=item)
        if not block.call:
            self.emit("response.content_part.added", **self._place(block), part=self._part(block))

    def on_block_text(self, block: Block, text: str) -> None:
        fields = self._place(block)
        if block.kind == "text":
            picked, self.latest.content_logprobs = self.latest.content_logprobs or (), None
            fields["logprobs"] = content_logprobs(self._vocabulary, picked)
            self._logprobs[block.index] += fields["logprobs"]
        self.emit(f"{_EVENTS[block.kind]}.delta", **fields, delta=text)

    def on_block_end(self, block: Block) -> None:
        done, place = f"{_EVENTS[block.kind]}.done", self._place(block)
        if block.call:
            self.emit(done, **place, name=block.call.name, arguments=block.text)
        else:
            part = self._part(block)
            self.emit(
                done, **place, **{key: part[key] for key in part.keys() & {"text", "logprobs"}}
            )
            self.emit("response.content_part.done", **place, part=part)
        self.emit("response.output_item.done", output_index=block.index, item=self._item(block))

    def on_end(self) -> dict[str, Any]:
        response = self._so_far() | {"status": "completed", "completed_at": int(time.time())}
        if self.latest.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            response |= {
                "status": "incomplete",
                "incomplete_details": details,
                "completed_at": None,
            }
        self._on_done(response)
        self.emit(f"response.{response['status']}", response=response)
        return response

    def on_error(self, error: DespinaError) -> None:
        # Programs that read the events look for either of the two; the SDKs raise at "error".
        fields = error_body(error)["error"]
        cause = {"code": "server_error", "message": fields["message"]}
        self.emit("error", **cause, param=fields["param"], error=fields)
        self.emit("response.failed", response=self._so_far() | {"status": "failed", "error": cause})

    def _so_far(self) -> dict[str, Any]:
        cached = {"cached_tokens": self.latest.cached_tokens, "cache_write_tokens": 0}
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": cached,
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.latest.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        return self._response | {"output": list(map(self._item, self.blocks)), "usage": usage}

    def _item_id(self, block: Block) -> str:
        return item_id(_PREFIXES[block.kind], self._id, block.index)

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _item(self, block: Block) -> dict[str, Any]:
        item = {
            "id": self._item_id(block),
            "status": "completed" if block.is_whole else "incomplete",
        }
        if call := block.call:
            fields = {"call_id": call.id, "name": call.name, "arguments": block.text}
            return {"type": "function_call", **item, **fields}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": [self._part(block)]}
        return {"type": "reasoning", **item, "summary": [], "content": [self._part(block)]}

    def _part(self, block: Block) -> dict[str, Any]:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs[block.index]
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}


def _settings_of(body: ResponsesRequest) -> dict[str, Any]:
    """A response repeats its request's settings."""
    defaults: dict[str, Any] = {
        **dict.fromkeys(["instructions", "max_output_tokens", "previous_response_id"]),
        **dict.fromkeys(["temperature", "top_p", "top_logprobs"]),
        "metadata": {},
        "parallel_tool_calls": True,
        "reasoning": ReasoningConfig(),
        "store": True,
        "text": TextConfig({"type": "text"}),
        "tool_choice": "auto",
        "tools": [],
    }
    settings = {name: body.get(name, default) for name, default in defaults.items()}
    return settings | {"background": False, "truncation": "disabled"}
