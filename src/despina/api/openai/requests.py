"""Request bodies: which fields there are, and which of them work."""

import json
from typing import Any, Required, TypeVar

import msgspec

from despina.api.bodies import json_object
from despina.cluster.routing import tickets
from despina.errors import InvalidRequest
from despina.protocol.generation import GenerateRequest
from despina.text.options import ChatOptions, Options, checked, option_names


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    """Both flags count as true when absent, as in `trtllm-serve`."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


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


# Features that despina lacks, each with the values, besides null, that do not ask for it.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "chat_template": (),
    "detokenize": (True,),
    "documents": ([],),
    "echo": (False,),  # In chat.
    "function_call": ("none", "auto"),
    "functions": ([],),
    "lora_request": (),
    "metadata": ({},),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "prediction": (),
    "prompt_embeds": (),
    "reasoning_effort": (),
    "return_context_logits": (False,),
    "service_tier": ("auto", "default"),
    "spaces_between_special_tokens": (True, False),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),  # In completions, as are tools.
    "tools": ([],),
    "top_p_min": (0,),
    "truncate_prompt_tokens": (),
}

Schema = TypeVar("Schema", bound=Request)


def parse(body: bytes, schema: type[Schema]) -> Schema:
    fields = json_object(body)
    for name in sorted((fields.keys() & _NEUTRAL.keys()) - option_names(schema)):
        value = fields.pop(name)
        if value is not None and value not in _NEUTRAL[name]:
            other = f", or send {json.dumps(_NEUTRAL[name][0])}" if _NEUTRAL[name] else ""
            raise InvalidRequest(f"is not supported. Leave it out{other}.", param=name)
    return checked(fields, schema)
