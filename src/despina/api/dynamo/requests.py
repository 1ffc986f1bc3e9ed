"""Dynamo's preprocessed requests, as options of a completion."""

import base64
from collections.abc import Mapping
from functools import partial
from typing import Any

from despina.cluster.routing.tickets import in_phase
from despina.errors import InvalidRequest
from despina.text.chat.prompting import Chat
from despina.text.completion import RequestContext
from despina.text.options import Options, checked
from despina.text.tokenizer import Tokenizer

TICKET = "despina_ticket"  # Its key in `disaggregated_params`.

Request = Mapping[str, Any]

_STOP_TOKEN_LISTS = "stop_token_ids", "stop_token_ids_hidden", "stop_token_ids_visible"
_UNSUPPORTED = "prompt_embeds", "multi_modal_data", "encoder_result"


def for_prefill(request: Request) -> tuple[Options, RequestContext]:
    """The decode worker samples every token, so this one is asked for the prompt's KV alone."""
    options = _scheduling(request) | {"max_tokens": 1, "ignore_eos": True}
    phase = partial(in_phase, request_type="context_only", sealed=b"", param="")
    return checked(options, Options), RequestContext(phase=phase)


def for_decode(request: Request, tokenizer: Tokenizer) -> tuple[Options, RequestContext]:
    """With no ticket, the worker computes the prompt itself."""
    for name in _UNSUPPORTED:
        if request.get(name):
            raise InvalidRequest("is not supported by despina's Dynamo worker.", param=name)
    options = _sampling(request) | _stopping(request) | _scheduling(request)
    outputs, phase = _part(request, "output_options"), None
    if ticket := _part(request, "prefill_result", "disaggregated_params").get(TICKET):
        sealed = base64.b64decode(ticket)
        phase = partial(
            in_phase, request_type="generation_only", sealed=sealed, param="prefill_result"
        )
    return checked(options, Options), RequestContext(
        logprobs=outputs.get("logprobs"),
        prompt_logprobs=outputs.get("prompt_logprobs"),
        # A chat's grammar lets the model reason before it answers.
        chat=Chat(tokenizer, {}) if request.get("require_reasoning") else None,
        phase=phase,
    )


def _sampling(request: Request) -> dict[str, Any]:
    """Both sides use vLLM's names, so an option that despina lacks is refused by its name."""
    options = _part(request, "sampling_options") | _part(request, "extra_args", "sampling_options")
    guided = _part(options, "guided_decoding")
    guided.pop("backend", None)
    options.pop("guided_decoding", None)
    return options | {"structured_outputs": guided}


def _stopping(request: Request) -> dict[str, Any]:
    """Stop strings are left to the front end, which has the text."""
    options = _part(request, "stop_conditions")
    options.pop("stop", None)
    token_ids = [token for name in _STOP_TOKEN_LISTS for token in options.pop(name, ())]
    return options | {"stop_token_ids": token_ids}


def _scheduling(request: Request) -> dict[str, Any]:
    """In Dynamo, a higher priority starts sooner."""
    routing = _part(request, "routing")
    return {"priority": -routing.get("priority", 0), "cache_salt": routing.get("cache_salt")}


def _part(request: Request, *path: str) -> dict[str, Any]:
    """A copy of a nested object, without its nulls."""
    for key in path:
        request = request.get(key) or {}
    return {key: value for key, value in request.items() if value is not None}
