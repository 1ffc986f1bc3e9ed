"""The bodies of completions and chat completions."""

from typing import Any, Required

import msgspec

from despina.cluster.routing import tickets
from despina.protocol.generation import GenerateRequest
from despina.text.options import ChatOptions, Options


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None

    def with_defaults(self, continuous: bool) -> "StreamOptions":
        """`include_usage` counts as true when absent, as in `trtllm-serve`."""
        asked = self.continuous_usage_stats
        return StreamOptions(
            self.include_usage is not False, continuous if asked is None else asked
        )


class HandOff(msgspec.Struct):
    """The ticket says all. A proxy passes the other fields back unread, and they are not needed."""

    request_type: str = tickets.WHOLE
    encoded_opaque_state: bytes | None = None

    def apply(self, request: GenerateRequest) -> GenerateRequest:
        sealed, param = self.encoded_opaque_state or b"", "disaggregated_params"
        return tickets.in_phase(request, self.request_type, sealed, param)


class Request(Options, total=False):
    model: str
    user: str
    stream: bool
    stream_options: StreamOptions
    disaggregated_params: HandOff
    prompt_logprobs: int
    return_token_ids: bool


class CompletionRequest(Request, total=False):
    prompt: Required[Any]
    echo: bool
    logprobs: int


class ChatRequest(Request, ChatOptions, total=False):
    messages: Required[list[Any]]
    max_completion_tokens: int
    prompt_token_ids: list[int]
    logprobs: bool
    top_logprobs: int
